"""Picks the fastest of the measured settings, and writes it as a line of Python."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from ..drafters.base import Settings

NOISE = 1.05  # a speed ratio below this may be measurement noise


def drafter_code(options: Mapping[str, Any]) -> str:
    """The source code of a `load_drafter` call with these arguments, omitting those that have their default values."""
    defaults, source = asdict(Settings()), options.get("source")
    left_out = ("source", "remember")  # `--forget` only changes how the benchmark measures, so it is not recommended
    words = ["model", *([] if source in (None, "retrieval") else [repr(source)])]
    words += [
        f"{name}={value!r}"
        for name, value in options.items()
        if name not in left_out and (name not in defaults or value != defaults[name])
    ]
    return f"hf_specgen.load_drafter({', '.join(words)})"


def assistant_code(draft_model: Any, needs_tokenizers: bool) -> dict[str, str]:
    name = repr(draft_model.name_or_path)
    loaded = f"transformers.{type(draft_model).__name__}.from_pretrained({name}, dtype=model.dtype).to(model.device)"
    tokenizers = {
        "tokenizer": "tokenizer",
        "assistant_tokenizer": f"transformers.AutoTokenizer.from_pretrained({name})",
    }
    return {"assistant_model": loaded, **(tokenizers if needs_tokenizers else {})}


def best_setting(
    overall: Mapping[str, Mapping[str, Any]], codes: Mapping[str, Mapping[str, str]], plain: str
) -> dict[str, Any]:
    """Of the methods in `codes`, the one that would be fastest for an answer as long as plain decoding's.

    Comparing tokens per second over whole calls would favour whichever method happened to write the longest answers,
    because the prefill then counts for less.
    """
    reference = overall[plain]
    later_tokens = (reference["tokens"] - reference["outputs"]) / reference["calls"]

    def seconds(name: str) -> float:
        rate = overall[name]["decoding_rate"]
        return overall[name]["first_token_seconds"] + (later_tokens / max(rate, 1e-9) if later_tokens else 0.0)

    best, *others = sorted(codes, key=seconds)
    arguments = ", ".join(f"{name}={code}" for name, code in codes[best].items())
    return {
        "method": best,
        "speedup": seconds(plain) / seconds(best),
        "close": [name for name in others if seconds(name) < NOISE * seconds(best)],
        "python": f"setting = dict({arguments})",
    }


def describe_best(best: Mapping[str, Any]) -> Sequence[str]:
    close = f" Within noise of it: {', '.join(best['close'])}." if best["close"] else ""
    return (
        f"The fastest lossless setting is {best['method']}: {best['speedup']:.2f}× plain for a whole answer, "
        f"first token included.{close}",
        "Make it once, and call `model.generate(**inputs, **setting)`:",
        best["python"],
    )

"""The ways of generating that are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..api.loading import load_drafter
from ..drafters.base import Drafter
from ..drafters.self_draft import SelfDrafter
from ..hf.placement import input_device
from ..runner.probe import sample_tokens
from ..verifiers.match import MatchVerifier
from ..verifiers.rejection import RejectionVerifier
from .acceptance_bound import AcceptanceRecorder
from .advice import assistant_code, drafter_code
from .llama_cpp import LlamaCpp
from .memory import memory_in_use

PLAIN, EARLY_EXIT, KERNELS = "plain", "early-exit", "kernels"
NAMES = (PLAIN, "prompt-lookup", "assistant", EARLY_EXIT, KERNELS, "retrieval", "auto", "draft-model")
NEED_DRAFT_MODEL = ("assistant", "draft-model")
NEED_ONE_ROW = ("prompt-lookup", "assistant", EARLY_EXIT)
LOOKUP_TOKENS = 10  # the value in Transformers' documentation and in Spec-Bench


@dataclass
class Method:
    name: str
    arguments: dict[str, Any]
    foreign_bytes: int = 0  # memory that the process holds only for other methods
    audit: AcceptanceRecorder | None = None
    peer: LlamaCpp | None = None  # if set, it generates instead of the model
    code: dict[str, str] | None = None  # `arguments` as Python source, if this method may be recommended


def prepare_methods(
    names: Sequence[str],
    model: Any,
    tokenizer: Any,
    load_draft: Callable[[], tuple[Any, Any]],
    drafter_options: dict[str, Any],
    warm_up: Callable[[dict[str, Any]], None],
    exit_layer: int | None,
    more_drafters: dict[str, dict[str, Any]],
) -> list[Method]:
    """Load and warm up each method, noting how much memory the draft model and our library hold.

    `more_drafters` gives the arguments of `load_drafter`, and a `verifier`, for the `names` that are not built in.
    """
    arguments: dict[str, dict[str, Any]] = {PLAIN: {}, "prompt-lookup": {"prompt_lookup_num_tokens": LOOKUP_TOKENS}}
    arguments[EARLY_EXIT] = {"assistant_early_exit": exit_layer}
    codes = {name: {key: repr(value) for key, value in own.items()} for name, own in arguments.items()}
    for name in arguments.keys() & names:
        warm_up(arguments[name])
    bare = memory_in_use(input_device(model))

    sources: dict[str, dict[str, Any]] = {KERNELS: {"budget": 1}, "retrieval": {}, "auto": {"source": "auto"}}
    sources |= more_drafters
    loaded: dict[str, dict[str, Any]] = {}  # loaded objects, which replace the names in `sources`
    if set(NEED_DRAFT_MODEL) & set(names):
        draft_model, draft_tokenizer = load_draft()
        sizes = {one.config.get_text_config().vocab_size for one in (model, draft_model)}
        tokenizers = {"tokenizer": tokenizer, "assistant_tokenizer": draft_tokenizer}
        arguments["assistant"] = {"assistant_model": draft_model, **(tokenizers if len(sizes) > 1 else {})}
        codes["assistant"] = assistant_code(draft_model, needs_tokenizers=len(sizes) > 1)
        sources["draft-model"] = {"source": draft_model.name_or_path}
        loaded["draft-model"] = {"source": draft_model, **tokenizers}
        for weight in draft_model.parameters():  # memory-mapped weights count as resident only once they have been read
            weight.detach().sum()
        if "assistant" in names:
            warm_up(arguments["assistant"])
    draft_bytes = memory_in_use(input_device(model)) - bare

    recorders, copies = {}, {}
    for name in [name for name in sources if name in names]:
        options = {**drafter_options, **sources[name]}
        verifier = options.pop("verifier", None)
        drafter: Drafter[Any] = load_drafter(model, **options | loaded.get(name, {}))
        arguments[name] = {"assistant_model": drafter, "verifier": verifier}
        warm_up(arguments[name])
        if isinstance(verifier, RejectionVerifier):
            verifier.watcher = recorders[name] = AcceptanceRecorder(verifier.scheme)
            codes[name] = {"assistant_model": drafter_code(options), "verifier": repr(verifier.name)}
        elif verifier is None or isinstance(verifier, MatchVerifier):
            codes[name] = {"assistant_model": drafter_code(options)}
        if isinstance(drafter, SelfDrafter):
            copies[name] = drafter
        drafter.reset()  # drop what the warm-up added to the tables
    library_bytes = memory_in_use(input_device(model)) - bare - draft_bytes

    copy_bytes = sum({one.bits: one.nbytes for one in copies.values()}.values())  # drafters of equal bits share one

    def foreign_bytes(name: str) -> int:
        other_copies = copy_bytes - (copies[name].nbytes if name in copies else 0)
        return draft_bytes * (name not in NEED_DRAFT_MODEL) + (other_copies if name in sources else library_bytes)

    return [
        Method(
            name,
            arguments[name],
            foreign_bytes(name),
            recorders.get(name),
            code=codes.get(name),
        )
        for name in names
    ]


def add_peers(methods: list[Method], paths: Sequence[Path], model: Any, context: int) -> None:
    device = input_device(model)
    before, peers = memory_in_use(device), []
    for path in paths:
        peer = LlamaCpp(path, model, context, on_cpu=device.type == "cpu")
        # Reads the weights into memory.
        peer.measure({"input_ids": torch.tensor([sample_tokens(model, 8)]), "max_new_tokens": 8}, 0)
        peers.append(Method(f"llama.cpp {path.stem}", {}, peer=peer))
    for method in methods if peers else ():
        method.foreign_bytes += memory_in_use(device) - before
    methods += peers

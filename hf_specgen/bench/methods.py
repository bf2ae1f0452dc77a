"""The ways of generating that are compared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..drafters.base import Drafter
from ..loading import load_drafter
from ..verifiers.rejection import RejectionVerifier
from .audit import Audit
from .memory import memory_in_use

PLAIN, EARLY_EXIT, KERNELS = "plain", "early-exit", "kernels"
NAMES = (PLAIN, "prompt-lookup", "assistant", EARLY_EXIT, KERNELS, "retrieval", "draft-model")
NEED_DRAFT_MODEL = ("assistant", "draft-model")
NEED_ONE_ROW = ("prompt-lookup", "assistant", EARLY_EXIT)
LOOKUP_TOKENS = 10  # the value in Transformers' documentation and in Spec-Bench


@dataclass
class Method:
    name: str
    arguments: dict[str, Any]
    foreign_bytes: int = 0  # memory that the process holds only for other methods
    audit: Audit | None = None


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
    for name in arguments.keys() & names:
        warm_up(arguments[name])
    bare = memory_in_use(model.device)

    sources: dict[str, dict[str, Any]] = {KERNELS: {"budget": 1}, "retrieval": {}, **more_drafters}
    if set(NEED_DRAFT_MODEL) & set(names):
        draft_model, draft_tokenizer = load_draft()
        sizes = {one.config.get_text_config().vocab_size for one in (model, draft_model)}
        tokenizers = {"tokenizer": tokenizer, "assistant_tokenizer": draft_tokenizer}
        arguments["assistant"] = {"assistant_model": draft_model, **(tokenizers if len(sizes) > 1 else {})}
        sources["draft-model"] = {"source": draft_model, **tokenizers}
        for weight in draft_model.parameters():  # a mapped file counts only once it has been read
            weight.detach().sum()
        if "assistant" in names:
            warm_up(arguments["assistant"])
    draft_bytes = memory_in_use(model.device) - bare

    audits = {}
    for name in [name for name in sources if name in names]:
        options = {**drafter_options, **sources[name]}
        verifier = options.pop("verifier", None)
        drafter: Drafter[Any] = load_drafter(model, **options)
        arguments[name] = {"assistant_model": drafter, "verifier": verifier}
        warm_up(arguments[name])
        if isinstance(verifier, RejectionVerifier):
            verifier.watcher = audits[name] = Audit(verifier.scheme)
        drafter.reset()  # the tables start as they were loaded
    library_bytes = memory_in_use(model.device) - bare - draft_bytes

    return [
        Method(
            name,
            arguments[name],
            draft_bytes * (name not in NEED_DRAFT_MODEL) + library_bytes * (name not in sources),
            audits.get(name),
        )
        for name in names
    ]

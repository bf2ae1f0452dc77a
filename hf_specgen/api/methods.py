"""The table of drafting methods: the options that each takes, and how its drafter is made."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ..checkpoints.local_heads import LoadedHead, load_local_head, with_prior
from ..drafters.base import Drafter, Settings
from ..drafters.dels import DeLSDrafter
from ..drafters.dflash import DFlashDrafter
from ..drafters.draft_model import ModelDrafter, vocabulary_between
from ..drafters.eagle3 import Eagle3Drafter
from ..drafters.echo import EchoDrafter
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.self_draft import SelfDrafter
from ..hf.pretrained import HUB_OPTIONS
from ..utils.text import show_value
from .auto import choose_drafter
from .sources import Source, load_draft_model

TOKENIZER_OPTIONS = ("tokenizer", "assistant_tokenizer")


class Method(NamedTuple):
    description: str  # for messages
    options: tuple[str, ...]  # beyond those of `Settings`
    make: Callable[..., Drafter[Any]]  # from the model, the settings, the `Source` and the options


def _from_tables(kind: Callable[..., Drafter[Any]]) -> Callable[..., Drafter[Any]]:
    def make(model: Any, settings: Settings, source: Source, retrieval: bool = True, **options: Any) -> Drafter[Any]:
        if retrieval is not True:
            raise ValueError("This drafter consists of retrieval, which cannot be turned off: leave `retrieval` out.")
        return kind(model, settings, source.saved, **options)

    return make


def _self(model: Any, settings: Settings, source: Source, **options: Any) -> Drafter[Any]:
    return SelfDrafter(model, settings, source.saved, **options)


def _auto(model: Any, settings: Settings, _source: Source, **options: Any) -> Drafter[Any]:
    return choose_drafter(model, settings, **options)


def _eagle3(model: Any, settings: Settings, source: Source, retrieval: bool = False) -> Drafter[Any]:
    return Eagle3Drafter(model, settings, source.network, source.saved, retrieval)


def _dflash(
    model: Any, settings: Settings, source: Source, retrieval: bool = False, prior: Any = None, **options: Any
) -> Drafter[Any]:
    """With a local head, which is given or was saved with the network, this is DeLS-Spec."""
    hub = {name: value for name, value in source.hub.items() if name not in ("revision", "subfolder")}  # the source's
    head, alpha, beta = None, options.get("alpha"), options.get("beta")
    if options.get("local_head") is not None:
        head = load_local_head(options["local_head"], model, prior, **hub)
    elif (
        source.saved is not None and "local_head" not in options and (head := LoadedHead.of(source.saved, source.name))
    ):
        head = head if prior is None else with_prior(head, prior, **hub)
    if head is not None:
        return DeLSDrafter(model, settings, source.network, head, source.saved, retrieval, alpha, beta)
    if any(value is not None for value in (alpha, beta, prior)):
        raise ValueError("`alpha`, `beta` and `prior` belong to a local head: pass `local_head`, or leave them out.")
    return DFlashDrafter(model, settings, source.network, source.saved, retrieval)


def _draft_model(
    model: Any, settings: Settings, source: Source, retrieval: bool = False, **options: Any
) -> Drafter[Any]:
    tokenizers = [options.pop(name, None) for name in TOKENIZER_OPTIONS]
    for name, given in zip(TOKENIZER_OPTIONS, tokenizers, strict=True):
        if given is not None and not hasattr(given, "get_vocab"):
            raise TypeError(f"`{name}` must be a loaded tokenizer, not {show_value(given)}.")
    draft_model = load_draft_model(source, model, options) if source.network is None else source.network
    vocabulary = vocabulary_between(model, draft_model, tokenizers[0], tokenizers[1], source.hub)
    return ModelDrafter(model, settings, draft_model, vocabulary, retrieval)


METHODS = {
    "retrieval": Method("the retrieval drafter", ("capacity", "retrieval"), _from_tables(RetrievalDrafter)),
    "echo": Method(
        "the echo drafter",
        ("capacity", "exit_layer", "rule", "buffer", "width", "retrieval"),
        _from_tables(EchoDrafter),
    ),
    "self": Method("a low-bit copy of the model", ("bits", "retrieval"), _self),
    "auto": Method("the source 'auto'", ("bits", "retrieval"), _auto),
    "dflash": Method("a DFlash drafter", ("retrieval", "local_head", "alpha", "beta", "prior"), _dflash),
    "eagle3": Method("an EAGLE-3 drafter", ("retrieval",), _eagle3),
    "loaded model": Method("a loaded draft model", (*TOKENIZER_OPTIONS, "retrieval"), _draft_model),
    "saved model": Method(
        "a saved draft model",
        (*TOKENIZER_OPTIONS, "retrieval", *HUB_OPTIONS, "dtype", "device_map", "quantization_config"),
        _draft_model,
    ),
}

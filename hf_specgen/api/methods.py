"""The table of drafting methods: the options that each takes, and how its drafter is made."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ..checkpoints.local_heads import LoadedHead, load_local_head, with_prior
from ..checkpoints.published.mtp import own_checkpoint, read_mtp
from ..drafters.base import Drafter, Settings
from ..drafters.dels import DeLSDrafter
from ..drafters.dflash import DFlashDrafter
from ..drafters.dflash2 import DFlash2Drafter
from ..drafters.draft_model import ModelDrafter, vocabulary_between
from ..drafters.dspark import DSparkDrafter
from ..drafters.eagle3 import Eagle3Drafter
from ..drafters.echo import EchoDrafter
from ..drafters.flexdraft import FlexDraftDrafter
from ..drafters.gemma4_assistant import AssistantDrafter
from ..drafters.hspec import HSpecDrafter, HSpecMarkovDrafter
from ..drafters.mtp import MtpDrafter
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.self_draft import SelfDrafter
from ..drafters.specblock import SpecBlockDrafter
from ..hf.pretrained import HUB_OPTIONS
from ..utils.text import show_value
from .auto import choose_drafter
from .parallel import PARALLEL_OPTIONS, remote_drafter
from .sources import Source, UnknownOptionError, load_draft_model

RETRIEVAL_OPTIONS = ("retrieval", "capacity")
NETWORK_OPTIONS = (*RETRIEVAL_OPTIONS, "adapt")
TOKENIZER_OPTIONS = ("tokenizer", "assistant_tokenizer")


class Method(NamedTuple):
    description: str  # for messages
    options: tuple[str, ...]  # beyond those of `Settings`
    make: Callable[..., Drafter[Any]]  # from the model, the settings, the `Source` and the options
    works_inside: bool = False  # whether it runs the model's layers or reads its keys, so that one rank is not enough


def _from_tables(kind: Callable[..., Drafter[Any]]) -> Callable[..., Drafter[Any]]:
    def make(model: Any, settings: Settings, source: Source, **options: Any) -> Drafter[Any]:
        if options.pop("retrieval", True) is not True:
            raise ValueError("This drafter consists of retrieval, which cannot be turned off: leave `retrieval` out.")
        if options.pop("adapt", True) is not True:
            raise ValueError("This drafter's tables always adapt: leave `adapt` out, or pass `remember=False`.")
        return kind(model, settings, source.saved, **options)

    return make


def _self(model: Any, settings: Settings, source: Source, **options: Any) -> Drafter[Any]:
    return SelfDrafter(model, settings, source.saved, **options)


def _auto(model: Any, settings: Settings, _source: Source, **options: Any) -> Drafter[Any]:
    return choose_drafter(model, settings, **options)


def _mtp(model: Any, settings: Settings, source: Source, retrieval: bool = True, **options: Any) -> Drafter[Any]:
    hub = _shared_hub_options(source) | {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    head = read_mtp(own_checkpoint(model, **hub), model)
    return MtpDrafter(model, settings, head, source.saved, retrieval=retrieval, **options)


def _shared_hub_options(source: Source) -> dict[str, Any]:
    """Those that also apply to other repositories than the source's."""
    return {name: value for name, value in source.hub.items() if name not in ("revision", "subfolder")}


def _assistant(model: Any, settings: Settings, source: Source, **retrieval: Any) -> Drafter[Any]:
    assistant = load_draft_model(source, model, {}) if source.network is None else source.network
    return AssistantDrafter(model, settings, assistant, **retrieval)


def _from_network(kind: Callable[..., Drafter[Any]]) -> Callable[..., Drafter[Any]]:
    def make(model: Any, settings: Settings, source: Source, ignore_keys: Any = None, **options: Any) -> Drafter[Any]:
        return kind(model, settings, source.network, source.saved, **options)

    return make


def _hspec(model: Any, settings: Settings, network: Any, *arguments: Any, **options: Any) -> Drafter[Any]:
    has_heads = network.config.markov_rank or network.config.confidence_inputs
    return (HSpecMarkovDrafter if has_heads else HSpecDrafter)(model, settings, network, *arguments, **options)


def _taken(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _dflash(model: Any, settings: Settings, source: Source, prior: Any = None, **options: Any) -> Drafter[Any]:
    """With a local head, which is given or was saved with the network, this is DeLS-Spec."""
    network, common, hub = source.network, _taken(options, NETWORK_OPTIONS), _shared_hub_options(source)
    if (scaled := options.get("scale_embeddings")) is not None:
        if not isinstance(scaled, bool):
            raise ValueError(f"`scale_embeddings` must be True or False, not {scaled!r}.")
        network.vocabulary = replace(network.vocabulary, scaled_embedding=scaled)
        network.config = replace(network.config, vocabulary=network.vocabulary)
    kind: type[DFlashDrafter] = DFlashDrafter
    if network.config.selector_rank:
        kind = DFlash2Drafter
    elif network.config.markov_rank or network.config.confidence_inputs:
        kind = DSparkDrafter
    if kind is not DFlashDrafter and options.get("local_head") is not None:
        raise ValueError(f"{source.name!r} has a head of its own that reads the drafts: leave `local_head` out.")
    head, alpha, beta = None, options.get("alpha"), options.get("beta")
    if options.get("local_head") is not None:
        head = load_local_head(options["local_head"], model, prior, **hub)
    elif (
        source.saved is not None and "local_head" not in options and (head := LoadedHead.of(source.saved, source.name))
    ):
        head = head if prior is None else with_prior(head, prior, **hub)
    if head is not None:
        return DeLSDrafter(model, settings, network, head, source.saved, alpha, beta, **common)
    if any(value is not None for value in (alpha, beta, prior)):
        raise ValueError("`alpha`, `beta` and `prior` belong to a local head: pass `local_head`, or leave them out.")
    return kind(model, settings, network, source.saved, **common)


def _draft_model(model: Any, settings: Settings, source: Source, **options: Any) -> Drafter[Any]:
    if chosen := {
        name: one for name, one in _taken(options, PARALLEL_OPTIONS).items() if one is not None or name == "context"
    }:
        return remote_drafter(model, settings, source, **chosen, **options)
    if source.network is not None and "device_map" in options:
        raise UnknownOptionError("Unknown option 'device_map' for a loaded draft model: move it with its own `to`.")
    retrieval = _taken(options, RETRIEVAL_OPTIONS)
    tokenizers = [options.pop(name, None) for name in TOKENIZER_OPTIONS]
    for name, given in zip(TOKENIZER_OPTIONS, tokenizers, strict=True):
        if given is not None and not hasattr(given, "get_vocab"):
            raise TypeError(f"`{name}` must be a loaded tokenizer, not {show_value(given)}.")
    draft_model = load_draft_model(source, model, options) if source.network is None else source.network
    vocabulary = vocabulary_between(model, draft_model, tokenizers[0], tokenizers[1], source.hub)
    return ModelDrafter(model, settings, draft_model, vocabulary, **retrieval)


METHODS = {
    "retrieval": Method("the retrieval drafter", NETWORK_OPTIONS, _from_tables(RetrievalDrafter)),
    "echo": Method(
        "the echo drafter",
        ("exit_layer", "rule", "buffer", "width", *NETWORK_OPTIONS),
        _from_tables(EchoDrafter),
        works_inside=True,
    ),
    "self": Method("a low-bit copy of the model", ("bits", *RETRIEVAL_OPTIONS), _self, works_inside=True),
    "auto": Method("the source 'auto'", ("bits", *RETRIEVAL_OPTIONS), _auto),
    "mtp": Method("a multi-token-prediction head", (*NETWORK_OPTIONS, *HUB_OPTIONS), _mtp, works_inside=True),
    "assistant": Method("a Gemma 4 assistant", NETWORK_OPTIONS, _assistant, works_inside=True),
    "dflash": Method(
        "a DFlash drafter",
        (*NETWORK_OPTIONS, "local_head", "alpha", "beta", "prior", "scale_embeddings", "ignore_keys"),
        _dflash,
    ),
    "eagle3": Method("an EAGLE-3 drafter", (*NETWORK_OPTIONS, "ignore_keys"), _from_network(Eagle3Drafter)),
    "specblock": Method(
        "a SpecBlock drafter", (*NETWORK_OPTIONS, "blocks", "ignore_keys"), _from_network(SpecBlockDrafter)
    ),
    "hspec": Method("an H-Spec drafter", (*NETWORK_OPTIONS, "ignore_keys"), _from_network(_hspec), works_inside=True),
    "flexdraft": Method(
        "a FlexDraft drafter",
        (*NETWORK_OPTIONS, "mode", "threshold", "ignore_keys"),
        _from_network(FlexDraftDrafter),
        works_inside=True,
    ),
    "loaded model": Method(
        "a loaded draft model", (*TOKENIZER_OPTIONS, *RETRIEVAL_OPTIONS, *PARALLEL_OPTIONS, "device_map"), _draft_model
    ),
    "saved model": Method(
        "a saved draft model",
        (
            *TOKENIZER_OPTIONS,
            *RETRIEVAL_OPTIONS,
            *PARALLEL_OPTIONS,
            *HUB_OPTIONS,
            "dtype",
            "device_map",
            "quantization_config",
        ),
        _draft_model,
    ),
}

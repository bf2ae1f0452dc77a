"""`load_drafter`, the one way in."""

import difflib
import logging
import os
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from ..checkpoints import Contents, read_drafter
from ..checkpoints.local_heads import LoadedHead, load_local_head, with_prior
from ..checkpoints.networks import saved_network
from ..checkpoints.published import Checkpoint, read_published
from ..drafters.base import Drafter, Settings
from ..drafters.dels import DeLSDrafter
from ..drafters.dflash import DFlashDrafter
from ..drafters.draft_model import ModelDrafter, SharedVocabulary, TranslatedVocabulary
from ..drafters.eagle3 import Eagle3Drafter
from ..drafters.echo import LAYERSKIP_MARK, EchoDrafter
from ..drafters.retrieval import RetrievalDrafter
from ..hf.config import text_config, token_set
from ..hf.placement import checked_model, generating_model, input_device
from ..hf.pretrained import HUB_OPTIONS, file_finder, load_model, load_tokenizer
from ..networks.dflash import DFlash
from ..runner import ModelRunner

logger = logging.getLogger(__name__)
_COMMON_OPTIONS = tuple(field.name for field in fields(Settings))
_TOKENIZER_OPTIONS = ("tokenizer", "assistant_tokenizer")
_FUSION_OPTIONS = ("alpha", "beta", "prior")
_METHODS = {
    "retrieval": (RetrievalDrafter, ("capacity",)),
    "echo": (EchoDrafter, ("capacity", "exit_layer", "rule", "buffer", "width")),
}


class UnknownOptionError(TypeError):
    pass


def load_drafter(model: Any, source: Any = None, *, budget: int | None = None, **options: Any) -> Drafter[Any]:
    """Make a drafter to pass as `model.generate(..., assistant_model=drafter)`.

    The first use of a model on a machine compiles kernels and times a few passes. Both are kept on disk.

    Args:
        model: The model to speed up. It is not changed.
        source: `None` or `"retrieval"` for the default drafter, which needs no download; `"echo"`; a
            small language model that drafts; or a folder or Hub id that holds one, a drafter trained
            here, or a published DFlash or EAGLE-3 checkpoint.
        budget: The most tokens in one pass of `model`, from 1 to 256. `None` chooses each round from
            measured cost, and `1` is plain decoding on our kernels.
        **options: `shape`, `kernels`, `prepack` and `remember`; `capacity` for retrieval and echo;
            `exit_layer`, `rule`, `buffer` and `width` for echo; `tokenizer` and `assistant_tokenizer`
            for a draft model; `retrieval` for DFlash and EAGLE-3; `local_head`, `alpha`, `beta` and
            `prior` for DeLS-Spec on DFlash; and the usual Hub arguments. See docs/api.md.
    """
    target = checked_model(model)
    settings = Settings(budget, **{name: options.pop(name) for name in _COMMON_OPTIONS if name in options})

    drafter: Drafter[Any]
    if source is None or (isinstance(source, str) and source in _METHODS):
        drafter = _method_drafter(target, settings, source or "retrieval", None, options)
    elif isinstance(source, str | os.PathLike):
        drafter = _saved_drafter(target, settings, source, options)
    elif (draft_model := generating_model(source)) is not None:
        _check_options(options, _TOKENIZER_OPTIONS, "a loaded draft model")
        drafter = _model_drafter(target, settings, draft_model, **options)
    else:
        raise TypeError(
            f"`source` must be 'retrieval', 'echo', a loaded language model, a folder or a Hub id, not {_show(source)}."
        )
    prepared = ModelRunner(target, settings.kernels, settings.prepack)
    prepared.warm_up(timed=budget is None)
    if drafter.exit_layer is not None and not prepared.can_split(drafter.exit_layer):
        logger.warning(
            "The layers of this %s cannot run apart, so ECHO drafts as retrieval does.", type(target).__name__
        )
    if drafter.taps and not prepared.returns_hidden_states(drafter.taps):
        raise ValueError(
            f"This {type(target).__name__} does not return the hidden states that the drafter reads: "
            "use the default drafter."
        )
    return drafter


def _show(value: Any) -> str:
    if isinstance(value, type):
        return f"the class {value.__name__}"
    return repr(value) if isinstance(value, str | int | float | None) else f"a {type(value).__name__}"


def _check_options(options: dict[str, Any], own: Iterable[str], drafter: str) -> None:
    known = [*_COMMON_OPTIONS, *own]
    if unknown := [name for name in options if name not in known]:
        raise UnknownOptionError(f"Unknown option {unknown[0]!r} for {drafter}, which takes {', '.join(known)}.")


def _method_drafter(
    model: Any, settings: Settings, method: str, saved: Contents | None, options: dict[str, Any]
) -> Drafter[Any]:
    kind, names = _METHODS[method]
    options = {**(saved.options if saved else {}), **options}
    _check_options(options, names, f"the {method} drafter")
    return kind(model, settings, saved, **options)


def _saved_drafter(model: Any, settings: Settings, source: Any, options: dict[str, Any]) -> Drafter[Any]:
    is_bare_word = isinstance(source, str) and "/" not in source and not os.path.exists(source)
    unknown = (
        f"Unknown source {source!r}: use 'retrieval', 'echo', a loaded model, an existing folder or a reachable Hub id."
    )
    if is_bare_word and difflib.get_close_matches(source.lower(), list(_METHODS), cutoff=0.75):
        raise ValueError(unknown)
    hub = {name: value for name, value in options.items() if name in HUB_OPTIONS}
    name, find = os.fspath(source), file_finder(source, **hub)
    own = {key: value for key, value in options.items() if key not in hub}
    if (saved := read_drafter(name, find, model)) is not None and saved.method in _METHODS:
        return _method_drafter(model, settings, saved.method, saved, own)
    network = read_published(Checkpoint(name, find), model) if saved is None else _saved_network(saved, name)
    if network is not None:
        return _network_drafter(model, settings, network, saved, name, own, hub)
    if "local_head" in options and find("config.json"):
        raise UnknownOptionError(f"`local_head` corrects a DFlash drafter, and {name!r} is not one: leave it out.")

    _check_options(
        options,
        [*_TOKENIZER_OPTIONS, *HUB_OPTIONS, "dtype", "device_map", "quantization_config"],
        "a saved draft model",
    )
    tokenizers = {name: options.pop(name) for name in _TOKENIZER_OPTIONS if name in options}
    try:
        draft_model = load_model(source, **{"dtype": model.dtype, "device": input_device(model), **options})
    except OSError as error:
        if is_bare_word:
            raise ValueError(unknown) from error
        raise
    if hasattr(draft_model.config, LAYERSKIP_MARK):
        logger.warning(
            "%s will draft as a second model. For ECHO, generate with it, and use the source 'echo'.", source
        )
    return _model_drafter(model, settings, draft_model, hub=hub, **tokenizers)


def _saved_network(saved: Contents, name: str) -> Any:
    if saved.method == "diversed":
        raise ValueError(
            f"{name!r} holds no drafter but a head: pass `verifier=EnsembleVerifier.from_pretrained(...)`."
        )
    network = saved_network(saved, "eagle3" if saved.method == "eagle3" else "dflash", name)
    if network is None and saved.method == "dels":
        raise ValueError(f"{name!r} holds only a local head: pass it as `local_head`, with a DFlash drafter as source.")
    if network is None:
        raise ValueError(f"The drafter in {name!r} is damaged (it has no network): copy or train it again.")
    return network


def _network_drafter(
    model: Any,
    settings: Settings,
    network: Any,
    saved: Contents | None,
    name: str,
    options: dict[str, Any],
    hub: dict[str, Any],
) -> Drafter[Any]:
    retrieval = options.get("retrieval", saved is not None and saved.options.get("retrieval", False))
    if not isinstance(network, DFlash):
        _check_options(options, ["retrieval"], "an EAGLE-3 drafter")
        return Eagle3Drafter(model, settings, network, saved, retrieval)
    _check_options(options, ["retrieval", "local_head", *_FUSION_OPTIONS], "a DFlash drafter")
    hub = {key: value for key, value in hub.items() if key not in ("revision", "subfolder")}  # those are the source's
    alpha, beta, prior = (options.get(key) for key in _FUSION_OPTIONS)
    head = None
    if options.get("local_head") is not None:
        head = load_local_head(options["local_head"], model, prior, **hub)
    elif saved is not None and "local_head" not in options and (head := LoadedHead.of(saved, name)):
        head = head if prior is None else with_prior(head, prior, **hub)
    if head is not None:
        return DeLSDrafter(model, settings, network, head, saved, retrieval, alpha, beta)
    if any(value is not None for value in (alpha, beta, prior)):
        raise ValueError("`alpha`, `beta` and `prior` belong to a local head: pass `local_head`, or leave them out.")
    return DFlashDrafter(model, settings, network, saved, retrieval)


def _model_drafter(
    model: Any,
    settings: Settings,
    draft_model: Any,
    tokenizer: Any = None,
    assistant_tokenizer: Any = None,
    hub: dict[str, Any] | None = None,
) -> ModelDrafter:
    if draft_model.config.is_encoder_decoder and not (
        model.config.is_encoder_decoder and model.main_input_name == draft_model.main_input_name
    ):
        raise ValueError(
            "An encoder-decoder model can only draft for another that takes the same inputs: use a decoder-only one."
        )
    for name, given in zip(_TOKENIZER_OPTIONS, (tokenizer, assistant_tokenizer), strict=True):
        if given is not None and not hasattr(given, "get_vocab"):
            raise TypeError(f"`{name}` must be a loaded tokenizer, not {_show(given)}.")
    configs = [text_config(one) for one in (model, draft_model)]
    sizes = [config.vocab_size for config in configs]
    ends = [token_set(getattr(config, "eos_token_id", None)) for config in configs]
    vocabulary: SharedVocabulary | TranslatedVocabulary = SharedVocabulary(*sizes)
    # Sizes also differ when one model pads its vocabulary, but then the end tokens agree.
    if assistant_tokenizer is not None or (sizes[0] != sizes[1] and all(ends) and not ends[0] & ends[1]):
        tokenizer = _tokenizer_of(model, {}) if tokenizer is None else tokenizer
        assistant_tokenizer = (
            _tokenizer_of(draft_model, hub or {}) if assistant_tokenizer is None else assistant_tokenizer
        )
        if tokenizer.get_vocab() != assistant_tokenizer.get_vocab():
            if draft_model.config.is_encoder_decoder:
                raise ValueError(
                    "An encoder-decoder draft model must share the target's tokenizer: choose one of its family."
                )
            vocabulary = TranslatedVocabulary(tokenizer, assistant_tokenizer, *sizes)
    return ModelDrafter(model, settings, draft_model, vocabulary)


def _tokenizer_of(model: Any, hub: dict[str, Any]) -> Any:
    try:
        return load_tokenizer(model.name_or_path, **hub)
    except OSError as error:
        raise ValueError(
            "The two models have different vocabularies: pass `tokenizer` and `assistant_tokenizer` to `load_drafter`."
        ) from error

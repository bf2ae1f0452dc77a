"""Works out what the `source` of `load_drafter` holds."""

import difflib
import logging
import os
from dataclasses import dataclass, field
from typing import Any

from ..checkpoints import Contents, read_drafter
from ..checkpoints.networks import kind_of, saved_network
from ..checkpoints.published import Checkpoint, read_published
from ..drafters.echo import LAYERSKIP_MARK
from ..drafters.gemma4_assistant import ASSISTANT_TYPES
from ..hf.config import is_multimodal
from ..hf.placement import generating_model, input_device
from ..hf.pretrained import HUB_OPTIONS, file_finder, load_model
from ..utils.text import show_value

logger = logging.getLogger(__name__)
NAMED = (
    "auto",
    "retrieval",
    "self",
    "mtp",
    "echo",
)  # the methods that need no files of their own, so a name is their source
_NAMES = ", ".join(map(repr, NAMED))


class UnknownOptionError(TypeError):
    pass


@dataclass
class Source:
    method: str  # a key of `METHODS`
    name: str = ""  # the folder or Hub id
    saved: Contents | None = None  # if it is a drafter that we saved
    network: Any = None  # a drafting network, or a loaded draft model
    hub: dict[str, Any] = field(default_factory=dict)  # the options with which its files were fetched

    @property
    def saved_options(self) -> dict[str, Any]:
        """A local head's `alpha` and `beta` are left out: they go with that head, which the caller may replace."""
        options = self.saved.options if self.saved else {}
        return {name: one for name, one in options.items() if self.method in NAMED or name in ("retrieval", "adapt")}


def find_source(source: Any, model: Any, options: dict[str, Any]) -> Source:
    if source is None or (isinstance(source, str) and source in NAMED):
        return Source(source or "retrieval")
    if isinstance(source, str | os.PathLike):
        return _read_source(source, model, options)
    if (draft_model := generating_model(source)) is None:
        raise TypeError(
            f"`source` must be {_NAMES}, a loaded language model, a folder or a Hub id, not {show_value(source)}."
        )
    return Source(
        "assistant" if draft_model.config.model_type in ASSISTANT_TYPES else "loaded model", network=draft_model
    )


def _read_source(source: Any, model: Any, options: dict[str, Any]) -> Source:
    name, hub = os.fspath(source), {key: value for key, value in options.items() if key in HUB_OPTIONS}
    if isinstance(source, str) and _is_bare_word(name) and difflib.get_close_matches(name.lower(), NAMED, cutoff=0.75):
        raise _unknown_source(name)
    find = file_finder(source, **hub)
    if (saved := read_drafter(name, find, model)) is not None and saved.method in NAMED:
        return Source(saved.method, name, saved, hub=hub)
    checkpoint = Checkpoint(name, find, _ignored_keys(options.get("ignore_keys")))
    network = read_published(checkpoint, model) if saved is None else _saved_network(saved, name)
    if network is not None:
        return Source(kind_of(network), name, saved, network, hub)
    if "local_head" in options and find("config.json"):
        raise UnknownOptionError(f"`local_head` corrects a DFlash drafter, and {name!r} is not one: leave it out.")
    return Source(
        "assistant" if checkpoint.config.get("model_type") in ASSISTANT_TYPES else "saved model", name, hub=hub
    )


def _ignored_keys(keys: Any) -> list[str]:
    keys = [keys] if isinstance(keys, str) else keys or []
    if not isinstance(keys, list | tuple | set) or not all(isinstance(key, str) for key in keys):
        raise TypeError(f"`ignore_keys` must be a list of keys of the checkpoint's config, not {show_value(keys)}.")
    return list(keys)


def load_draft_model(source: Source, model: Any, options: dict[str, Any]) -> Any:
    try:
        like_model = {"dtype": model.dtype, "device": input_device(model), "with_vision": is_multimodal(model)}
        draft_model = load_model(source.name, **{**like_model, **source.hub, **options})
    except OSError as error:
        if _is_bare_word(source.name):
            raise _unknown_source(source.name) from error
        raise
    if hasattr(draft_model.config, LAYERSKIP_MARK):
        logger.warning(
            "%s will draft as a second model. For ECHO, generate with it, and use the source 'echo'.", source.name
        )
    return draft_model


def _is_bare_word(name: str) -> bool:
    return "/" not in name and not os.path.exists(name)


def _unknown_source(name: str) -> ValueError:
    return ValueError(
        f"Unknown source {name!r}: use {_NAMES}, a loaded model, an existing folder or a reachable Hub id."
    )


def _saved_network(saved: Contents, name: str) -> Any:
    if saved.method == "diversed":
        raise ValueError(
            f"{name!r} holds no drafter but a head: pass `verifier=EnsembleVerifier.from_pretrained(...)`."
        )
    network = saved_network(saved, "dflash" if saved.method == "dels" else saved.method, name)
    if network is None and saved.method == "dels":
        raise ValueError(f"{name!r} holds only a local head: pass it as `local_head`, with a DFlash drafter as source.")
    if network is None:
        raise ValueError(f"The drafter in {name!r} is damaged (it has no network): copy or train it again.")
    return network

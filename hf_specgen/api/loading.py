"""`load_drafter`, the one way in."""

from dataclasses import fields
from typing import Any

from ..drafters.base import Drafter, Settings
from ..drafters.copying import Documents
from ..hf.placement import checked_model
from ..hf.ranks import Ranks
from .methods import METHODS
from .sources import UnknownOptionError, find_source

_COMMON_OPTIONS = tuple(field.name for field in fields(Settings))


def load_drafter(model: Any, source: Any = None, *, budget: int | None = None, **options: Any) -> Drafter[Any]:
    """Make a drafter to pass as `model.generate(..., assistant_model=drafter)`.

    The first use of a model on a machine compiles kernels and times a few passes. Both are kept on disk.

    Args:
        model: The model to speed up. It is not changed.
        source: `"retrieval"`, the default; `"self"`, a low-bit copy of the model; `"mtp"`, the head in its own
            checkpoint; `"auto"` for the best of those; `"echo"`; a small language model or a Gemma 4 assistant; or
            a folder or Hub id that holds one, a drafter trained here, or a published one such as DFlash or EAGLE-3.
        budget: The most tokens of one row in a pass of `model`, from 1 to 256. `None` chooses each round from
            measured cost, and `1` is plain decoding on our kernels.
        **options: `shape`, `kernels`, `graphs`, `prepack`, `remember`, `retrieval` and `capacity`; `bits` for self
            and auto; `exit_layer`, `rule`, `buffer` and `width` for echo; `tokenizer` and `assistant_tokenizer` for a
            draft model, or `parallel` and `address` to run it in a Ray actor; `adapt` for trained drafters;
            `local_head`, `alpha`, `beta` and `prior` for DeLS-Spec; `blocks` for SpecBlock; `mode` and `threshold` for
            FlexDraft; `scale_embeddings` and `ignore_keys` for published checkpoints; and the usual Hub arguments.
            See docs/api.md.
    """
    target = checked_model(model)
    settings = Settings(budget, **{name: options.pop(name) for name in _COMMON_OPTIONS if name in options})
    found = find_source(source, target, options)
    method = METHODS[found.method]
    options = found.saved_options | {name: value for name, value in options.items() if name not in found.hub}
    if options.get("parallel") is not None and "parallel" not in method.options:
        raise ValueError(f"`parallel` needs a draft model as `source`, not {method.description}.")
    if unknown := [name for name in options if name not in method.options]:
        known = ", ".join([*_COMMON_OPTIONS, *method.options])
        raise UnknownOptionError(f"Unknown option {unknown[0]!r} for {method.description}, which takes {known}.")
    if method.works_inside and Ranks.of(target).are_several:
        raise ValueError(
            f"The model is split over several processes, and {method.description} needs all of it in one: "
            "use retrieval, a draft model, DFlash, EAGLE-3 or SpecBlock."
        )
    drafter = method.make(target, settings, found, **options)
    if found.saved is not None:
        drafter.documents = drafter.loaded_documents = Documents.of(found.saved.tensors)
    drafter.prepare(target)
    return drafter

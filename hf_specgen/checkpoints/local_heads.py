"""Finding a DeLS-Spec head: one of ours, or the files that its authors publish."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ..hf.pretrained import file_finder
from ..networks.local_head import LocalHead, log_prior
from ..networks.shared_embeddings import share_embeddings
from . import Contents, read_drafter
from .networks import COUNTS, saved_network
from .published.dels import HEAD_FILES, PRIOR_FILES, read_counts, read_head

Finder = Callable[[str], Path | None]


@dataclass(frozen=True)
class LoadedHead:
    network: LocalHead
    counts: Tensor | None  # how often each token occurs, for the unigram prior
    tuned: dict[str, Any] = field(default_factory=dict)  # alpha and beta, if they were saved with it

    @classmethod
    def of(cls, saved: Contents, source: str) -> "LoadedHead | None":
        if (network := saved_network(saved, "local_head", source)) is None:
            return None
        tuned: dict[str, Any] = {name: saved.options[name] for name in ("alpha", "beta") if name in saved.options}
        return cls(network, saved.tensors.get(COUNTS), tuned)

    @property
    def prior(self) -> Tensor | None:
        return None if self.counts is None else log_prior(self.counts)


def load_local_head(source: Any, model: Any, prior: Any = None, **hub: Any) -> LoadedHead:
    """Each of `source` and `prior` is a folder, a file, a Hub id, or a Hub id followed by a path."""
    size, width = share_embeddings(model).head.weight.shape
    find, file = _place("local_head", source, hub)
    if file is None and (saved := read_drafter(os.fspath(source), find, model)) is not None:
        if (head := LoadedHead.of(saved, os.fspath(source))) is None:
            raise ValueError(
                f"{os.fspath(source)!r} holds a {saved.method} drafter, not a local head: run `hf-specgen train dels`."
            )
    else:
        network = read_head(_first(find, [file] if file else HEAD_FILES, "local head", source), size, width)
        beside = None if prior is not None else next(filter(None, map(find, PRIOR_FILES)), None)
        head = LoadedHead(network, None if beside is None else read_counts(beside, size))
    return head if prior is None else with_prior(head, prior, **hub)


def with_prior(head: LoadedHead, prior: Any, **hub: Any) -> LoadedHead:
    find, file = _place("prior", prior, hub)
    path = _first(find, [file] if file else PRIOR_FILES, "prior", prior)
    return replace(head, counts=read_counts(path, head.network.config.vocabulary_size))


def _place(option: str, source: Any, hub: dict[str, Any]) -> tuple[Finder, str | None]:
    """Where to look, and the file's name if one was given."""
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"`{option}` must be a folder, a file or a Hub id, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    file = path.name if path.is_file() or (not path.exists() and path.suffix in (".pt", ".npz")) else None
    folder = path.parent if file else path
    if folder.exists() or not isinstance(source, str) or folder.is_absolute() or source.startswith("."):
        return file_finder(folder, **hub), file
    inside = {"subfolder": "/".join(folder.parts[2:])} if len(folder.parts) > 2 else {}
    return file_finder("/".join(folder.parts[:2]), **{**hub, **inside}), file


def _first(find: Finder, names: Sequence[str], what: str, source: Any) -> Path:
    if (path := next(filter(None, map(find, names)), None)) is None:
        raise FileNotFoundError(
            f"No {what} was found at {os.fspath(source)!r}: check the path, or your connection and the Hub id, "
            "which may be followed by a subfolder, as in 'dt3t/DeLS-Spec-Weights/qwen3-8b'."
        )
    return path

"""Faster `generate` for Hugging Face models, with the same text.

    drafter = hf_specgen.load_drafter(model)
    output = model.generate(**inputs, assistant_model=drafter, max_new_tokens=256)

Importing this package wraps Transformers' `generate` and `generate_batch`. Calls without one of our drafters pass
straight through.
"""

from typing import TYPE_CHECKING, Any

from .utils import command as _command

# This comes first, so that an unsupported release of Transformers gets a clear message.
try:
    from .hf import versions as _versions  # noqa: F401
except ImportError as _error:
    if _command.is_command():  # its `main` cannot catch this, since the package is imported before it runs
        raise SystemExit(_command.report(str(_error).partition("\n")[0])) from None
    raise

# isort: split
from .api.attachment import attach, detach
from .api.batch_generation import install_hook as _install_batch_hook
from .api.diffusion import generate_diffusion
from .api.generation import FallbackWarning
from .api.generation import install_hook as _install_hook
from .api.loading import load_drafter
from .api.pickles import install_aliases as _install_aliases
from .drafters.custom import NextTokenDrafter
from .drafters.dels.fusion import LongShortFusion
from .grammars import GrammarLogitsProcessor
from .utils.version import __version__ as __version__
from .verifiers import EnsembleVerifier, optimal_acceptance
from .verifiers.diversed import EnsembleLogitsProcessor

if TYPE_CHECKING:
    from .training import train

__all__ = [
    "EnsembleLogitsProcessor",
    "EnsembleVerifier",
    "FallbackWarning",
    "GrammarLogitsProcessor",
    "LongShortFusion",
    "NextTokenDrafter",
    "attach",
    "detach",
    "generate_diffusion",
    "load_drafter",
    "optimal_acceptance",
    "train",
]


def __getattr__(name: str) -> Any:
    """The trainer is imported on first use, since most programs only generate."""
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .training import train

    return train


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


_install_aliases()
_install_hook()
_install_batch_hook()

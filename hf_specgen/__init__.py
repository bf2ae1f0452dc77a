"""Faster `generate` for Hugging Face models, with the same text.

    drafter = hf_specgen.load_drafter(model)
    output = model.generate(**inputs, assistant_model=drafter, max_new_tokens=256)

Importing this package wraps `GenerationMixin.generate`. Calls without one of our drafters pass straight through.
"""

from . import versions as _versions  # noqa: F401  (first: other modules would fail less clearly on another release)
from .drafters.next_token import NextTokenDrafter
from .generation import FallbackWarning
from .generation import install_hook as _install_hook
from .loading import load_drafter
from .processors import EnsembleLogitsProcessor, LongShortFusion
from .training import train
from .verifiers import EnsembleVerifier, optimal_acceptance

__all__ = [
    "EnsembleLogitsProcessor",
    "EnsembleVerifier",
    "FallbackWarning",
    "LongShortFusion",
    "NextTokenDrafter",
    "load_drafter",
    "optimal_acceptance",
    "train",
]
__version__ = "0.1.0"

_install_hook()

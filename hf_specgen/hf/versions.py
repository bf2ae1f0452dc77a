"""The supported releases of Transformers, and how they differ.

This module is imported first, so that an unsupported release fails with a clear message.
"""

import inspect
import warnings
from typing import Any

import transformers
from packaging.version import Version

OLDEST, NEWEST = "5.17", "5.27"  # .ci/run tests both


def check_release(installed: str) -> None:
    release, oldest, newest = (Version(text).release[:2] for text in (installed, OLDEST, NEWEST))
    advice = (
        f"hf_specgen supports Transformers {OLDEST} to {NEWEST}, and {installed} is installed: "
        f'run `pip install "transformers=={NEWEST}.*"`'
    )
    if release < oldest or release[0] > newest[0]:
        raise ImportError(f"{advice}.")
    if release > newest:
        warnings.warn(f"{advice} if a call with a drafter fails.", stacklevel=2)


check_release(transformers.__version__)


def _since(release: str) -> bool:
    return Version(transformers.__version__).release[:2] >= Version(release).release


CACHE_NAMES = ("cache",) if _since("5.24") else ("past_key_values", "cache_params")
# Whether a list in `output_hidden_states` holds indices into the `hidden_states` tuple. Before 5.23 it held layer
# indices.
INDEXES_HIDDEN_STATES = _since("5.23")


def layer_kinds_and_options(config: Any) -> list[tuple[str, dict[str, Any]]]:
    kinds, options = transformers.cache_utils.get_layer_types_and_kwargs(config)
    if isinstance(options, dict):  # older releases return one dict for all layers
        options = [{} if kind == "full_attention" else options for kind in kinds]
    return list(zip(kinds, options, strict=True))


def record_past(cache: Any, recurrent_states: int) -> None:
    """Makes the cache keep past states, so that it can be cropped.

    Older releases cannot keep recurrent states, and report that such a cache cannot be cropped.
    """
    activate = cache.activate_past_recording
    activate(**({"recurrent_states_to_keep": recurrent_states} if inspect.signature(activate).parameters else {}))

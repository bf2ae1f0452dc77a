"""What tests must say differently for each release of Transformers."""

import transformers
from packaging.version import Version

from hf_specgen.hf.versions import CACHE_NAMES

CACHE = CACHE_NAMES[0]
RECURRENT = ("qwen3_next", "qwen3_5_text", "lfm2", "mamba2")


def is_before(release):
    return Version(transformers.__version__) < Version(release)


def speculating(*model_types):
    """Without those that run plain on this release."""
    return [kind for kind in model_types if not (kind in RECURRENT and is_before("5.25"))]

"""What tests must say differently for each release of Transformers."""

import pytest
import transformers
from packaging.version import Version

from hf_specgen.versions import CACHE_NAMES

CACHE = CACHE_NAMES[0]


def since(release):
    return pytest.mark.skipif(
        Version(transformers.__version__) < Version(release), reason=f"needs Transformers {release}"
    )

"""Measures how the inputs of a model's linear layers vary, in one pass."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...hf.config import position_limit, text_config
from ...hf.placement import input_device
from ...hf.pretrained import load_tokenizer
from ...hf.view import make_view
from ...kernels.low_bit import Channels
from ...runner import Batch
from ...runner.probe import sample_tokens
from .skeleton import skeleton

TOKENS, SINKS = 96, 2  # the first tokens have huge activations, and are never drafts
TEXT = """Question: A ferry leaves at 9:45 and sails 18 km in 40 minutes. How fast is it?

Sure! **Speed** is distance over time, so 18 / (2/3) = 27 km/h. In Python:

```python
def speed(distance, minutes):
    return distance * 60 / minutes
```

Die Fähre war früher viel langsamer. When Mrs. Okafor first crossed the strait in 1962, she said, the passengers were
so cold that they shared their blankets, and nobody expected to arrive before dark.
"""


def measure_channels(model: Any, batch: Batch, paths: Collection[str]) -> dict[str, Channels]:
    found: dict[str, Channels] = {}

    def note(path: str, _module: Any, arguments: tuple[Tensor, ...]) -> None:
        inputs = arguments[0].reshape(-1, arguments[0].shape[-1])[SINKS:].float()
        if len(inputs) >= 16 and inputs.isfinite().all():  # an expert may get too few tokens
            deviations, means = torch.std_mean(inputs, dim=0)
            # A channel that was quiet in this text may not be in others.
            found[path] = Channels(means.cpu(), (deviations + 0.1 * deviations.mean() + 1e-12).cpu())

    with batch.with_kernels(make_view(skeleton(model, {}, {}))) as view:
        for path in paths:
            view.get_submodule(path).register_forward_pre_hook(partial(note, path))
        view(input_ids=torch.tensor([_tokens(model)], device=input_device(model)), use_cache=False)
    return found


def _tokens(model: Any) -> list[int]:
    """Real text is a little better than arbitrary tokens, but needs the tokenizer to be at hand."""
    count = min(TOKENS, position_limit(model))
    try:
        tokens = load_tokenizer(model.name_or_path, local_files_only=True)(TEXT).input_ids if model.name_or_path else []
    except (OSError, ValueError, ImportError):
        tokens = []
    is_usable = len(tokens) > TOKENS // 2 and max(tokens) < text_config(model).vocab_size
    return tokens[:count] if is_usable else sample_tokens(model, count)

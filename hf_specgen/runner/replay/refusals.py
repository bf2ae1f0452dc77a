"""Why a model, or a drafter beside it, runs without CUDA graphs."""

import logging
from collections.abc import Hashable
from itertools import chain
from typing import Any

from ...hf.hooks import counting_hook
from ...hf.model_code import LIBRARIES

logger = logging.getLogger(__name__)


class Refusals:
    """Of one model. Each reason is logged once."""

    def __init__(self, model_name: str) -> None:
        self._model_name = model_name
        self.failed: dict[Hashable, str] = {}  # by the model's code, or by a kind of drafts
        self._logged: list[tuple[str | None, str]] = []

    @property
    def reasons(self) -> list[str]:
        return [reason for _, reason in self._logged]

    def note(self, reason: str, subject: str | None = None) -> None:
        if (subject, reason) not in self._logged:
            self._logged.append((subject, reason))
            logger.warning("%s runs without CUDA graphs, since %s.", subject or f"This {self._model_name}", reason)

    def fail(self, key: Hashable, reason: str, subject: str | None = None) -> None:
        """Recording has failed, and is not tried again until `release`."""
        self.failed[key] = reason
        self.note(reason, subject)


def obstacle_to_graphs(model: Any, autocasts: bool) -> str | None:
    """What is known without trying."""
    devices = {tensor.device for tensor in chain(model.parameters(), model.buffers())}
    if any(device.type == "meta" for device in devices):
        return "some of its weights are offloaded"
    if len(devices) > 1 or (getattr(model, "tp_size", None) or 1) > 1:
        return "it lies on several devices"
    if autocasts:
        return "`torch.autocast` is on: cast the model itself instead"
    if hook := counting_hook(model):
        return f"a replay would not call the hook {hook}: remove it"
    for module in model.modules():
        if type(module).__module__.partition(".")[0] not in LIBRARIES:
            return f"a replay would skip the Python code of {type(module).__name__}, which is from no library we know"
    return None

"""Runs a model: its passes, its KV cache, and the probes that show what it supports."""

from .batch import Batch
from .capabilities import Unsupported
from .model_runner import ModelRunner

__all__ = ["Batch", "ModelRunner", "Unsupported"]

"""Reads users' prompts and texts, for training and for the benchmark."""

from .examples import Example, read_examples

__all__ = ["Example", "read_examples"]

"""Compiles and follows grammars with llguidance, which is imported only when one is made."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from ..core.constraint import Legal
from ..utils.text import show_value
from .matcher import unpacked

# With free white space hardly any token would be forced, and a model could write blanks without end.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_converted: WeakKeyDictionary[Any, dict[Any, LLTokenizer]] = WeakKeyDictionary()  # converting one takes a second


@dataclass(frozen=True)
class LLGuidanceMatcher:
    state: LLMatcher
    end_tokens: tuple[int, ...]

    @classmethod
    def compile(cls, tokenizer: Any, kind: str, source: Any, end_tokens: tuple[int, ...]) -> "LLGuidanceMatcher":
        if kind == "json_schema":
            grammar = LLMatcher.grammar_from_json_schema(_schema(source), defaults=JSON_STYLE)
        elif isinstance(source, str):
            grammar = LLMatcher.grammar_from_regex(source) if kind == "regex" else LLMatcher.grammar_from_lark(source)
        else:
            raise TypeError(f"`{kind}` must be a string, not {show_value(source)}.")
        known, key = _converted.setdefault(tokenizer, {}), (len(tokenizer), end_tokens)
        if key not in known:
            known[key] = from_tokenizer(tokenizer, eos_token=list(end_tokens))
        state = LLMatcher(known[key], grammar, log_level=0)
        state.compute_bitmask()  # some faults show only now
        if state.is_error():
            raise ValueError(f"`{kind}` cannot be compiled, so correct or simplify it: {_cause(state)}")
        return cls(state, end_tokens)

    def after(self, token: int) -> "LLGuidanceMatcher | None":
        if token in self.end_tokens:
            return None
        state = self.state.deep_copy()
        return LLGuidanceMatcher(state, self.end_tokens) if state.try_consume_tokens([token]) else None

    @cached_property
    def only_ends(self) -> NDArray[np.bool_]:
        mask = np.zeros_like(self.mask())
        mask[list(self.end_tokens)] = True
        return mask

    def mask(self) -> NDArray[np.bool_]:
        mask = unpacked(self.state.compute_bitmask())
        if self.state.is_error():
            raise RuntimeError(f"The grammar cannot go on, so correct or simplify it: {_cause(self.state)}")
        return mask

    def legal(self) -> Legal | None:
        state = self.state.deep_copy()  # an error would stay in a state that the processor may share
        mask = unpacked(state.compute_bitmask())
        return None if state.is_error() else Legal.of(mask)


def _schema(source: Any) -> str:
    if hasattr(source, "model_json_schema"):  # a Pydantic model
        source = source.model_json_schema()
    try:
        schema = json.loads(source if isinstance(source, str) else json.dumps(source))
    except (ValueError, TypeError) as error:
        raise ValueError(f"`json_schema` is not valid JSON ({error}): correct it.") from None
    if not isinstance(schema, dict):
        raise TypeError(f"`json_schema` must be a dict, its JSON or a Pydantic model, not {show_value(source)}.")
    return json.dumps(schema)


def _cause(state: LLMatcher) -> str:
    return state.get_error().partition("<state>")[0].strip()[:1000]

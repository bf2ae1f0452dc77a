"""A logits processor that keeps the answer within a grammar."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerFast

from ..core.constraint import without_banned
from ..hf.config import token_set
from ..hf.current_call import current_call
from ..utils.text import show_value

if TYPE_CHECKING:
    from .with_llguidance import LLGuidanceMatcher


class GrammarLogitsProcessor(LogitsProcessor):
    """Allows only answers that match a JSON schema, a regular expression or a Lark grammar.

    Drafts see the grammar, so forced text takes no passes of its own. It works in a plain `generate` too, and can be
    used for any number of calls, one at a time. It needs the `grammar` extra.

    Args:
        tokenizer: The model's.
        json_schema: A dict, its JSON, or a Pydantic model. The answer is spaced as by `json.dumps`.
        regex: It must match the whole answer.
        lark: A grammar in llguidance's variant of Lark.
        eos_token_id: The token, or tokens, that end a complete answer. By default it is the tokenizer's.
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        json_schema: Any = None,
        regex: str | None = None,
        lark: str | None = None,
        eos_token_id: int | Iterable[int] | None = None,
    ) -> None:
        sources = {"json_schema": json_schema, "regex": regex, "lark": lark}
        if len(given := [kind for kind, source in sources.items() if source is not None]) != 1:
            raise ValueError(f"Give exactly one of `json_schema`, `regex` and `lark`, not {len(given)} of them.")
        if not isinstance(tokenizer, PreTrainedTokenizerFast):
            raise TypeError(f"`tokenizer` must be a fast tokenizer from `AutoTokenizer`, not {show_value(tokenizer)}.")
        end_tokens = tuple(token_set(tokenizer.eos_token_id if eos_token_id is None else eos_token_id))
        if not end_tokens or not all(isinstance(token, int) and 0 <= token < len(tokenizer) for token in end_tokens):
            raise ValueError(
                "A grammar needs the id of one of the tokenizer's tokens to end on: pass it as `eos_token_id`."
            )
        try:
            from .with_llguidance import LLGuidanceMatcher
        except ModuleNotFoundError as error:
            raise ImportError('A grammar needs llguidance: run `pip install "hf_specgen[grammar]"`.') from error
        self._rows = GrammarRows(LLGuidanceMatcher.compile(tokenizer, given[0], sources[given[0]], end_tokens))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self._rows(input_ids, scores)


class _Row(NamedTuple):
    answer: list[int]
    matcher: "LLGuidanceMatcher | None"  # None once the answer has ended, and only padding follows


class GrammarRows:
    """The processor itself, with the state of each row of one call."""

    def __init__(self, start: "LLGuidanceMatcher") -> None:
        self.start = start
        self._call: object = None
        self._prompts = torch.zeros(0, 0)
        self._rows: list[_Row] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        ids, (rows, length) = input_ids.cpu(), self._prompts.shape
        if self._call is current_call.get() and len(ids) == rows and torch.equal(ids[:, :length], self._prompts):
            self._rows = [self._after(answer) for answer in ids[:, length:].tolist()]
        else:
            self._call, self._prompts, self._rows = current_call.get(), ids.clone(), [_Row([], self.start)] * len(ids)
        masks = [self.start.only_ends if matcher is None else matcher.mask() for _, matcher in self._rows]
        return without_banned(scores, np.stack(masks))

    def _after(self, answer: list[int]) -> _Row:
        """Beams swap rows, and Transformers' assisted decoding goes back."""
        before = answer[:-1]
        read, matcher = next((old for old in self._rows if old.answer == before), _Row([], self.start))
        for token in answer[len(read) :]:
            matcher = None if matcher is None else matcher.after(token)
        return _Row(answer, matcher)

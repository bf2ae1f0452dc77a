"""A logits processor that keeps the answer within a grammar."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerFast

from ..core.constraint import without_banned
from ..hf.config import token_set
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
        end_tokens = tuple(sorted(token_set(tokenizer.eos_token_id if eos_token_id is None else eos_token_id)))
        if not end_tokens or not all(0 <= token < len(tokenizer) for token in end_tokens):
            raise ValueError("A grammar needs one of the tokenizer's tokens to end on: pass it as `eos_token_id`.")
        try:
            from .with_llguidance import LLGuidanceMatcher
        except ModuleNotFoundError as error:
            raise ImportError('A grammar needs llguidance: run `pip install "hf_specgen[grammar]"`.') from error
        self._rows = GrammarRows(LLGuidanceMatcher.compile(tokenizer, given[0], sources[given[0]], end_tokens))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        self._rows.follow(input_ids)
        return without_banned(scores, np.stack([self._rows.mask(row) for row in range(len(input_ids))]))


class _Row(NamedTuple):
    answer: list[int]
    matcher: "LLGuidanceMatcher | None"  # None once the answer has ended, and only padding follows


class GrammarRows:
    """The state of each row. A processor is not told when a call starts, so that is read from the ids."""

    def __init__(self, start: "LLGuidanceMatcher") -> None:
        self._start = start
        self._only_ends = np.zeros_like(start.mask())
        self._only_ends[list(start.end_tokens)] = True
        self._prompts = torch.zeros(0, 0)
        self.rows: list[_Row] = []

    def follow(self, input_ids: Tensor) -> None:
        """A call goes on if a row adds one token to what was seen. Beams swap rows, and assisted decoding goes back."""
        ids, (rows, length) = input_ids.cpu(), self._prompts.shape
        has_prompts = len(ids) == rows and ids.shape[1] > length and torch.equal(ids[:, :length], self._prompts)
        answers = ids[:, length:].tolist() if has_prompts else []
        if any(answer[:-1] == old.answer[: len(answer) - 1] for answer in answers for old in self.rows):
            self.rows = [self._after(answer, self.rows) for answer in answers]
        else:
            self._prompts, self.rows = ids.clone(), [_Row([], self._start)] * len(ids)

    def mask(self, row: int) -> NDArray[np.bool_]:
        matcher = self.rows[row].matcher
        return self._only_ends if matcher is None else matcher.mask()

    def for_row(self, row: int) -> Callable[[Tensor, Tensor], Tensor]:
        """The processor for one row of the batch that was last followed, so that the rows can advance apart."""

        def process(input_ids: Tensor, scores: Tensor) -> Tensor:
            self.rows[row] = self._after(input_ids[0, self._prompts.shape[1] :].tolist(), [self.rows[row]])
            return without_banned(scores, self.mask(row))

        return process

    def _after(self, answer: list[int], known: list[_Row]) -> _Row:
        before = answer[:-1]
        read, matcher = next((old for old in known if old.answer == before), _Row([], self._start))
        for token in answer[len(read) :]:
            matcher = None if matcher is None else matcher.after(token)
        return _Row(answer, matcher)

"""Runs ahead over the tokens that a `prefix_allowed_tokens_fn` forces.

The function may keep state. So it gets exactly plain decoding's calls, in their order, only sooner: it is asked about
a position once all rows are certain up to there, and its answers are kept for Transformers' processor.
"""

import copy
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..core.constraint import Legal
from ..core.tree import TokenPath
from ..hf.generate_call import Call
from ..hf.processors import end_tokens, host_checked_length, is_row_wise, may_ban

LARGEST_VOCABULARY = 2**24


class Steps(Protocol):
    """The sampler that all rows of the call share."""

    padding: int | None
    length: int

    @property
    def ids(self) -> Tensor: ...

    def is_padding(self, member: int) -> bool: ...


class _Position(NamedTuple):
    ids: Tensor  # [rows, tokens before it]
    answers: list[Any]  # for each row, the allowed tokens. An exception is the last entry
    legal: dict[int, Legal | None]  # the same as masks, for the rows that have needed one

    def legal_in(self, row: int) -> Legal | None:
        if row not in self.legal:
            self.legal[row] = _as_legal(np.array(self.answers[row]))
        return self.legal[row]


class PrefixFunction:
    steps: Steps

    def __init__(self, processor: Any, call: Call) -> None:
        self._function, self._criteria = processor._prefix_allowed_tokens_fn, call.criteria
        self.processor = copy.copy(processor)
        self.processor._prefix_allowed_tokens_fn = self._answer
        self._asked: dict[int, _Position] = {}  # by the number of tokens before it
        # Another processor could overrule a forced token, and a user's criterion could stop before it.
        banned = [may_ban(one) for one in call.processors if one is not processor]
        self._runs_ahead = None not in banned and all(map(is_row_wise, call.criteria))
        self._uncertain = end_tokens(call.criteria).union(*(own for own in banned if own))  # even if they are forced
        self._checked_length = host_checked_length(call.criteria)

    def legal(self, row: int, path: TokenPath) -> Legal | None:
        position = self._at(len(path))
        if position is None or isinstance(position.answers[-1], Exception):
            return None
        if path and position.ids[row, -len(path) :].tolist() != list(path):
            return None
        return position.legal_in(row)

    def _at(self, ahead: int) -> _Position | None:
        """None if the text is not certain up to there."""
        length = self.steps.length + ahead
        if length not in self._asked:
            ids = self._forced(self._at(ahead - 1)) if ahead else self.steps.ids
            if ids is None:
                return None
            random_state = torch.get_rng_state()
            self._asked[length] = _Position(ids, self._ask(ids), {})
            # If it draws random numbers, running ahead would take those that sampling is to get.
            self._runs_ahead &= torch.equal(random_state, torch.get_rng_state())
        return self._asked[length]

    def _forced(self, position: _Position | None) -> Tensor | None:
        """The ids after this position, if every row has only one choice there, and the call goes on after it."""
        if position is None or not self._runs_ahead or isinstance(position.answers[-1], Exception):
            return None
        running = [row for row in range(len(position.ids)) if not self.steps.is_padding(row)]
        column = [self.steps.padding] * len(position.ids)
        for row in running:
            legal = position.legal_in(row)
            if legal is None or len(legal.few) != 1 or legal.few[0] in self._uncertain:
                return None
            column[row] = legal.few[0]
        ids = torch.cat([position.ids, position.ids.new_tensor(column)[:, None]], dim=1)
        return None if ids.shape[1] >= self._checked_length and self._criteria(ids, None)[running].any() else ids

    def _ask(self, ids: Tensor) -> list[Any]:
        answers: list[Any] = []
        for row, own in enumerate(ids):
            try:
                allowed = self._function(row, own)
                answers.append(allowed.tolist() if hasattr(allowed, "tolist") else _as_list(allowed))
            except Exception as error:  # it is raised when decoding gets here
                return [*answers, error]
            if not answers[-1]:  # the processor raises at this row, and asks about no further one
                return [*answers, ValueError()]
        return answers

    def _answer(self, row: int, ids: Tensor) -> Any:
        self._asked.pop(len(ids) - 1, None)
        if (position := self._asked.get(len(ids))) is None or not torch.equal(position.ids[row], ids):
            self._asked = {}
            return self._function(row, ids)
        if isinstance(answer := position.answers[row], Exception):
            raise answer
        return answer


def _as_list(allowed: Any) -> list[Any]:
    """A copy, since the function may use its list again."""
    return (
        [one.tolist() for one in allowed]
        if any(isinstance(one, Tensor) for one in islice(allowed, 1))
        else list(allowed)
    )


def _as_legal(allowed: NDArray[Any]) -> Legal | None:
    if allowed.dtype.kind != "i" or allowed.ndim != 1 or allowed.min() < 0 or allowed.max() >= LARGEST_VOCABULARY:
        return None  # the processor will make of it what it can
    mask = np.zeros(allowed.max() + 1, np.bool_)
    mask[allowed] = True
    return Legal.of(mask)


class PrefixConstraint(NamedTuple):
    function: PrefixFunction
    row: int

    def legal(self, path: TokenPath) -> Legal | None:
        return self.function.legal(self.row, path)

    def advance(self, tokens: Sequence[int]) -> None:
        """The function reads the text from the sampler."""

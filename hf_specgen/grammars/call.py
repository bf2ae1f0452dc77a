"""Finds the grammars among the logits processors of a `generate` call."""

from typing import Any

from transformers import PrefixConstrainedLogitsProcessor

from ..core.constraint import Constraint
from ..hf.generate_call import Call
from ..hf.processors import for_row, is_row_wise
from .matcher import MatcherConstraint
from .prefix_function import PrefixConstraint, PrefixFunction, Steps
from .processor import GrammarLogitsProcessor, GrammarRows
from .with_xgrammar import XGrammarMatcher, is_xgrammar


def splits_by_row(processor: Any) -> bool:
    """A subclass of our own processor may expect the whole batch."""
    return is_row_wise(processor) or type(processor) is GrammarLogitsProcessor


class Grammars:
    def __init__(self, call: Call) -> None:
        self._call, self.processors = call, list(call.processors)
        self._functions: list[PrefixFunction] = []
        for index, one in enumerate(call.processors):
            if type(one) is PrefixConstrainedLogitsProcessor and one._num_beams == 1:
                self._functions.append(PrefixFunction(one, call))
                self.processors[index] = self._functions[-1].processor

    def processors_of(self, row: int) -> list[Any]:
        """For a call of one row, or one whose processors all split by row. They leave our own grammars untouched."""
        return [
            GrammarRows(one._rows.start) if isinstance(one, GrammarLogitsProcessor) else for_row(one, row)
            for one in self.processors
        ]

    def constraints(self, shared: Steps) -> list[tuple[Constraint, ...]]:
        """For each row. Only a `prefix_allowed_tokens_fn` needs the sampler, and with one all rows share it."""
        for function in self._functions:
            function.steps = shared
        return [self._of(row) for row in range(len(self._call.input_ids))]

    def _of(self, row: int) -> tuple[Constraint, ...]:
        found: list[Constraint] = [PrefixConstraint(function, row) for function in self._functions]
        for one in self._call.processors:
            if isinstance(one, GrammarLogitsProcessor):
                found.append(MatcherConstraint(one._rows.start))
            elif is_xgrammar(one):
                found.append(MatcherConstraint(XGrammarMatcher.of(one, row)))
        return tuple(found)

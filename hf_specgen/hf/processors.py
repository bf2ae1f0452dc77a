"""What we know about Transformers' own logits processors and stopping criteria."""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import transformers
from torch import Tensor

from ..core.device_sampling import Warp

# These only reshape the scores that they are given, so they can be applied to a drafter's scores too.
_WARPERS = tuple(
    getattr(transformers, f"{name}LogitsWarper")
    for name in "Epsilon Eta MinP Temperature TopH TopK TopP Typical".split()
)
_ROW_WISE = _WARPERS + tuple(
    getattr(transformers, name)
    for name in """
    EosTokenCriteria MaxLengthCriteria StopStringCriteria ExponentialDecayLengthPenalty ForcedBOSTokenLogitsProcessor
    ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor NoBadWordsLogitsProcessor NoRepeatNGramLogitsProcessor
    RepetitionPenaltyLogitsProcessor SequenceBiasLogitsProcessor SuppressTokensAtBeginLogitsProcessor
    SuppressTokensLogitsProcessor
    """.split()
)
_BAN_ONLY_END_TOKENS = tuple(
    getattr(transformers, name)
    for name in """
    ForcedEOSTokenLogitsProcessor InfNanRemoveLogitsProcessor LogitNormalization MinLengthLogitsProcessor
    MinNewTokensLengthLogitsProcessor RepetitionPenaltyLogitsProcessor
    """.split()
)


def is_row_wise(processor_or_criterion: Any) -> bool:
    """Whether it keeps no state and treats all rows alike, so that it can be given one row at a time."""
    return type(processor_or_criterion) in _ROW_WISE


def may_ban(processor: Any) -> set[int] | None:
    """The tokens, apart from end tokens, that it could ever ban. None if that is not known.

    Warpers always leave the likeliest token, and a forced end changes only the last step.
    """
    kind = type(processor)
    if kind in _WARPERS or kind in _BAN_ONLY_END_TOKENS:
        return set()
    if kind is transformers.SuppressTokensLogitsProcessor:
        return set(processor.suppress_tokens.tolist())
    if kind is transformers.SuppressTokensAtBeginLogitsProcessor:
        return set(processor.begin_suppress_tokens.tolist())
    return None


def for_row(processor: Any, row: int) -> Any:
    """A row-wise processor for one row of its batch. The repetition penalty knows each row's amount of padding."""
    if isinstance(lengths := getattr(processor, "prompt_ignore_length", None), Tensor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = lengths[row, None]
    return processor


def final_warpers(processors: Sequence[Any]) -> list[Any]:
    kinds = (*_WARPERS, transformers.LogitNormalization)
    return list(takewhile(lambda one: type(one) in kinds, reversed(processors)))[::-1]


def warpers_among(processors: Sequence[Any]) -> Callable[[Tensor], Tensor]:
    return partial(transformers.LogitsProcessorList(one for one in processors if type(one) in _WARPERS), None)


def warp_of(processors: Sequence[Any]) -> Warp | None:
    """Their settings, if they are only temperature, top-k, top-p and min-p, as `generate` itself sets them up."""
    left, settings = list(processors), {}
    for name, kind in zip(Warp._fields, ("Temperature", "TopK", "TopP", "MinP"), strict=True):
        if left and type(left[0]) is getattr(transformers, f"{kind}LogitsWarper"):
            options = vars(left.pop(0))
            if options.get("filter_value", -math.inf) != -math.inf or options.get("min_tokens_to_keep", 1) != 1:
                return None
            settings[name] = options[name]
    return None if left else Warp(**settings)


def end_tokens(criteria: Sequence[Any]) -> frozenset[int]:
    ends = (one.eos_token_id.flatten().tolist() for one in criteria if type(one) is transformers.EosTokenCriteria)
    return frozenset(token for own in ends for token in own)


def host_checked_length(criteria: Sequence[Any]) -> int:
    """Below this length only an end token stops a row, which the host can check without a device sync."""
    lengths = [sys.maxsize]
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            lengths += [criterion.max_length, criterion.max_position_embeddings or sys.maxsize]
        elif type(criterion) is not transformers.EosTokenCriteria:
            return 0
    return min(lengths)

"""The `prediction` of a `generate` call: text that the answer will probably resemble."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..core.stats import Totals
from ..core.suffix_array import SuffixArray, common_suffix, joined
from ..hf.token_ids import as_texts, is_one_text, token_ids

MOST_TOKENS = 131_072  # of one row
SHORTEST_RUN = 3  # shorter runs of a prediction's tokens occur in any answer


class Predictions:
    def __init__(self, value: Any, config: Any, tokenizer: Any) -> None:
        self._is_shared = value is None or is_one_text(value)
        self._indexes = [_index(text, config, tokenizer) for text in as_texts(value)]

    def by_row(self, rows: int, copies: int) -> list[SuffixArray | None]:
        """`generate` has made so many `copies` of each prompt."""
        if self._is_shared:
            return self._indexes * rows
        if len(self._indexes) not in (rows, rows // copies):
            raise ValueError(
                f"`prediction` has {len(self._indexes)} entries for {rows // copies} prompts: "
                "give one for each, or None for a prompt that has none."
            )
        return [self._indexes[row * len(self._indexes) // rows] for row in range(rows)]


def _index(text: Any, config: Any, tokenizer: Any) -> SuffixArray | None:
    ids = [] if text is None else token_ids([text], config, tokenizer, "prediction", MOST_TOKENS)
    return SuffixArray(joined(ids)) if any(map(len, ids)) else None


def count_prediction(stats: Totals, prediction: SuffixArray, answer: Sequence[int]) -> None:
    """As in OpenAI's API, a prediction's tokens are accepted if they appear in the answer, and else rejected."""
    text, copied = list(answer), Counter[int]()
    while text:
        length = _run_at_end(prediction, text)
        is_run = length >= min(SHORTEST_RUN, len(prediction))
        copied.update(text[-length:] if is_run else ())
        del text[-length if is_run else -1 :]
    accepted = (copied & Counter(prediction.tokens)).total()  # a token that the answer repeats counts only once
    stats.accepted_prediction_tokens += accepted
    stats.rejected_prediction_tokens += len(prediction) - accepted


def _run_at_end(prediction: SuffixArray, text: list[int]) -> int:
    tokens = prediction.tokens
    # The index leaves out the prediction's end, since nothing can be copied from there.
    ends = [len(tokens) - 1, *(end for end, _ in prediction.longest_matches(text))]
    return max(common_suffix(text, tokens, end, most=len(text)) for end in ends)

"""What a drafter's earlier steps have shown about speed. Times are counted in passes without drafts."""

import math
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

ROUNDS, PAIRS = 64, 31  # how many of each are remembered
RETRY_SHARE = 0.007  # of decoding time, which may go to trying a drafter that has been losing time
BREAK_EVEN = 0.99  # a speed-up this close to 1 may be bad luck
MOST_CREDIT, MOST_DEBT = 4.0, 8.0
STALL = 4.0  # drafting that takes longer than this may have met a pause of the whole process


class DraftRound(NamedTuple):
    tokens: float  # for each row
    time: float
    stalled: bool = False


@dataclass
class History:
    """Three estimates: a correction of the cost curve, the recent speed-up, and the time that drafts may still lose.

    Threads share it without a lock: each field is replaced whole, so at worst an update is lost.
    """

    exponents: tuple[float, ...] = (0.0, 0.0, 0.0)
    rounds: tuple[DraftRound, ...] = (DraftRound(1.125, 1.0),) * 16  # so a new drafter may lose two passes at first
    credit: float = 0.0
    passes_since_pair: int = 0

    @property
    def exponent(self) -> float:
        """A pass of n tokens takes the calibrated time, multiplied by n to this power and by the machine's load."""
        return median(self.exponents)

    @property
    def speedup(self) -> float:
        tokens, times, _ = zip(*self.rounds, strict=True)
        return sum(tokens) / sum(times)

    @property
    def needs_plain_pass(self) -> bool:
        """While all passes have one size, a wrong curve looks like a slow machine, so one without drafts is run."""
        return self.passes_since_pair >= min(2 ** (len(self.exponents) // 2 + 1), 64)

    def allows_drafting(self, is_drafting: bool) -> bool:
        """A drafter that is not losing time may go into debt to read a prompt, and then goes on to earn that back."""
        return self.credit >= 0 or (self.speedup > BREAK_EVEN and (is_drafting or self.credit > -MOST_DEBT))

    def record_pass(self, this: tuple[int, float], previous: tuple[int, float] | None) -> None:
        """Each is a pass's tokens, and its time over the calibrated time. Neighbours see the same load."""
        self.credit = min(self.credit + RETRY_SHARE, MOST_CREDIT)
        self.passes_since_pair += 1
        if previous is not None and not 0.5 < this[0] / previous[0] < 2:
            exponent = math.log(this[1] / previous[1]) / math.log(this[0] / previous[0])
            self.exponents, self.passes_since_pair = (*self.exponents, exponent)[-PAIRS:], 0

    def record_drafts(self, tokens: float, scoring: float, drafting: float, catching_up: float) -> None:
        """A single stall is not charged to the drafter. A second one soon after is."""
        stalled = drafting > STALL
        is_excused = stalled and not any(one.stalled for one in self.rounds)
        time = scoring + (0.0 if is_excused else drafting)
        self.rounds = (*self.rounds, DraftRound(float(tokens), float(time), bool(stalled)))[-ROUNDS:]
        self.credit += float(tokens - time - catching_up)

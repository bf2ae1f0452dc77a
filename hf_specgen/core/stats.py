"""What speculation achieved, in one call or over many."""

from dataclasses import dataclass, field
from typing import NamedTuple

from .tree import Tree


class Waits(NamedTuple):
    """What one round got from a drafter that runs beside the target."""

    hits: int = 0  # sequences whose draft had been made ahead
    misses: int = 0
    seconds: float = 0.0  # for which the target stood still


@dataclass(frozen=True)
class Round:
    """One pass of the target. Each field is keyed by the row of the batch."""

    trees: dict[int, Tree]  # what was scored; a row's first tree is only the last token of its prompt
    paths: dict[int, list[int]]  # the accepted nodes, root first
    tokens: dict[int, list[int]]  # the new tokens: one after each node of the path
    waits: Waits = field(default=Waits(), repr=False, compare=False)


@dataclass
class Totals:
    tokens: int = 0  # new tokens of all rows, without padding
    passes: int = 0  # through the target's last layer, the prefill included
    drafted: int = 0
    accepted: int = 0
    layer_passes: int = 0  # calls of one of the target's decoder layers
    lossless: bool = True
    summed_variation: float = 0.0  # over the new tokens: how far each one's distribution was from the target's
    summed_divergence: float = 0.0
    # Those of `prediction` that are in the answer, and the rest.
    accepted_prediction_tokens: int = field(default=0, kw_only=True)
    rejected_prediction_tokens: int = field(default=0, kw_only=True)
    # See `Waits`.
    hits: int = field(default=0, kw_only=True)
    misses: int = field(default=0, kw_only=True)
    waiting_seconds: float = field(default=0.0, kw_only=True)

    @property
    def hit_rate(self) -> float | None:
        """None unless the drafter has drafted ahead."""
        return self.hits / (self.hits + self.misses) if self.hits + self.misses else None

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes if self.passes else 0.0

    @property
    def tokens_per_row_pass(self) -> float:
        """What one row gains from one pass, however large the batch. 1.0 means that drafts gave nothing."""
        # In each of its passes a row gains its accepted drafts and one more token.
        return self.tokens / (self.tokens - self.accepted) if self.tokens else 0.0

    @property
    def total_variation(self) -> float:
        return self.summed_variation / self.tokens if self.tokens else 0.0

    @property
    def divergence(self) -> float:
        """KL(target ‖ mixture), in nats per token."""
        return self.summed_divergence / self.tokens if self.tokens else 0.0

    def add(self, other: "Totals") -> None:
        self.tokens += other.tokens
        self.passes += other.passes
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.layer_passes += other.layer_passes
        self.lossless &= other.lossless
        self.summed_variation += other.summed_variation
        self.summed_divergence += other.summed_divergence
        self.accepted_prediction_tokens += other.accepted_prediction_tokens
        self.rejected_prediction_tokens += other.rejected_prediction_tokens
        self.add_waits(Waits(other.hits, other.misses, other.waiting_seconds))

    def add_waits(self, waits: Waits) -> None:
        self.hits += waits.hits
        self.misses += waits.misses
        self.waiting_seconds += waits.seconds


@dataclass
class Speculation(Totals):
    """The `.speculation` of a `generate` output."""

    fallback: str | None = None  # why the call ran plain
    rounds: list[Round] = field(default_factory=list, repr=False)
    in_step: str | None = None  # why the rows of a batch could not each advance at their own pace

    def record(self, round_: Round) -> None:
        self.rounds.append(round_)
        self.passes += 1
        self.add_waits(round_.waits)
        for row, tree in round_.trees.items():
            self.tokens += len(round_.tokens[row])
            self.drafted += len(tree) - 1
            self.accepted += len(round_.paths[row]) - 1

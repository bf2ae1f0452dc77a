"""What speculation achieved, in one call or over many."""

from dataclasses import dataclass, field

from .tree import Tree


@dataclass(frozen=True)
class Round:
    """One pass of the target. Each field is keyed by the row of the batch."""

    trees: dict[int, Tree]  # what was offered; the prefill offers lone roots
    paths: dict[int, list[int]]  # the accepted nodes, root first
    tokens: dict[int, list[int]]  # the new tokens: one after each node of the path


@dataclass
class Totals:
    tokens: int = 0  # new tokens of all rows, without padding
    passes: int = 0  # through the target's last layer, the prefill included
    drafted: int = 0
    accepted: int = 0
    layer_passes: int = 0  # calls of one of the target's decoder layers

    @property
    def tokens_per_pass(self) -> float:
        return self.tokens / self.passes if self.passes else 0.0

    def add(self, other: "Totals") -> None:
        self.tokens += other.tokens
        self.passes += other.passes
        self.drafted += other.drafted
        self.accepted += other.accepted
        self.layer_passes += other.layer_passes


@dataclass
class Speculation(Totals):
    """The `.speculation` of a `generate` output."""

    lossless: bool = True
    fallback: str | None = None  # why the call ran plain
    rounds: list[Round] = field(default_factory=list, repr=False)

    def record(self, round_: Round) -> None:
        self.rounds.append(round_)
        self.passes += 1
        for row, tree in round_.trees.items():
            self.tokens += len(round_.tokens[row])
            self.drafted += len(tree) - 1
            self.accepted += len(round_.paths[row]) - 1

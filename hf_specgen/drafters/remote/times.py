"""What a remote drafter's earlier rounds have shown. Threads share it without a lock: at worst an update is lost."""

from dataclasses import dataclass, field
from statistics import median

MOST_DEPTH = 16
USUAL_DEPTHS = range(2, 9)  # that are chosen from, without a fixed budget
LEAST_CHANCE = 0.15  # that the last token of a draft is accepted


@dataclass
class Median:
    recent: tuple[float, ...] = ()

    def add(self, value: float) -> None:
        self.recent = (*self.recent, value)[-9:]

    @property
    def value(self) -> float:
        return median(self.recent or (0.0,))


@dataclass
class Rate:
    hits: float
    tries: float

    def add(self, hits: int, tries: int) -> None:
        kept = (1 - 1 / 128) ** tries
        self.hits, self.tries = self.hits * kept + hits, self.tries * kept + tries

    @property
    def value(self) -> float:
        return min(max(self.hits / self.tries, 0.02), 0.98)


@dataclass
class Times:
    """In seconds."""

    verifying: Median = field(default_factory=Median)
    step: Median = field(default_factory=Median)  # of the draft model, with one draft for each sequence
    step_ahead: Median = field(default_factory=Median)  # with all guesses
    transport: Median = field(default_factory=Median)
    accepted: Rate = field(default_factory=lambda: Rate(2.8, 4))
    # How often an outcome was guessed, after a round with drafts and after a plain one.
    hits: dict[bool, Rate] = field(default_factory=lambda: {True: Rate(1.5, 2), False: Rate(1.5, 2)})

    @property
    def acceptance(self) -> float:
        return self.accepted.value

    def count_drafts(self, drafted: int, accepted: int) -> None:
        self.accepted.add(accepted, min(accepted + 1, drafted))

    def count_call(self, depth: int, is_ahead: bool, seconds: float, waited: float | None) -> None:
        (self.step_ahead if is_ahead else self.step).add(seconds / (depth + is_ahead))
        if waited is not None and not is_ahead:
            self.transport.add(max(waited - seconds, 0.0))

    def drafting(self, depth: int, is_ahead: bool = False) -> float:
        """From an ask to its reply. Drafting ahead takes one more step, for the guesses."""
        own, other = (self.step_ahead, self.step) if is_ahead else (self.step, self.step_ahead)
        return (depth + is_ahead) * (own.value or other.value) + self.transport.value

    def tokens(self, depth: int) -> float:
        """That a round with drafts gives."""
        return (1 - self.acceptance ** (depth + 1)) / (1 - self.acceptance)

    def best_depth(self, is_ahead: bool) -> int:
        """The longest draft that is ready when the target is, and whose end is likely enough to matter."""
        fitting = [
            depth
            for depth in USUAL_DEPTHS
            if self.drafting(depth, is_ahead) <= self.verifying.value and self.acceptance**depth > LEAST_CHANCE
        ]
        return max(fitting, default=USUAL_DEPTHS[0])

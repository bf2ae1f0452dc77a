"""A comparison's state, and what it means in words. It is plain data, since ZeroGPU pickles it."""

from dataclasses import dataclass, field

from limits import MOST_NEW_TOKENS

PLAIN = "Plain decoding"
TIE = 1.05  # a smaller ratio of speeds is within the noise of one run


@dataclass(frozen=True)
class Answer:
    title: str
    pieces: list[tuple[str, bool]] = field(default_factory=list)  # each token's text, and whether it was drafted
    rate: float = 0.0  # tokens per second after the first; 0 before the second
    finished: bool = False
    hit_limit: bool = False


@dataclass(frozen=True)
class Round:
    """A draft tree, whose last node is the model's own token after the accepted path."""

    labels: list[str]
    parents: list[int]
    path: list[int]  # the root and the accepted drafts

    @property
    def drafted(self) -> int:
        return len(self.parents) - 2

    @property
    def accepted(self) -> int:
        return len(self.path) - 1


@dataclass(frozen=True)
class Outcome:
    rounds: list[Round]
    equal: bool
    lossless: bool = True
    fallback: str | None = None  # why the call with a drafter ran plain


@dataclass(frozen=True)
class Comparison:
    plain: Answer
    fast: Answer
    outcome: Outcome | None = None  # once both have finished
    out_of_time: bool = False


def status(comparison: Comparison) -> str:
    plain, fast = comparison.plain, comparison.fast
    if comparison.outcome and comparison.outcome.fallback:
        return f"No winner: {fast.title} ran without drafts, because {comparison.outcome.fallback}."
    if comparison.outcome:
        return winner(plain, fast)
    if comparison.out_of_time:
        return "Stopped, because the GPU time ran out. Try again, or lower “New tokens”."
    if plain.finished:
        return f"{fast.title} is writing…"
    return f"{PLAIN} is writing, and {fast.title} goes next…" if plain.pieces else "Getting ready…"


def winner(plain: Answer, fast: Answer) -> str:
    slower, faster = sorted((plain, fast), key=lambda answer: answer.rate)
    if not slower.rate:
        return "No winner: an answer of one token is too short to time."
    if (ratio := faster.rate / slower.rate) < TIE:
        return "A tie: both were about equally fast."
    return f"{faster.title} won: it was {ratio:.2f} times as fast."


def waiting(ahead: int) -> str:
    return f"Waiting: {ahead} {'comparison is' if ahead == 1 else 'comparisons are'} ahead of yours…"


def limit_note(answer: Answer) -> str:
    if not answer.hit_limit:
        return ""
    remedy = " Raise “New tokens” for more." if len(answer.pieces) < MOST_NEW_TOKENS else ""
    return f"Cut off at the limit of {len(answer.pieces)} tokens.{remedy}"

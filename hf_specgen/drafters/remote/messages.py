"""What a target and its remote drafter send each other."""

from typing import NamedTuple

from ...core.draft_sampling import DraftSampling
from ...core.tree import TokenPath

Key = tuple[str, int]  # a connection's random name, and a sequence's number in it


class Sampling(NamedTuple):
    rule: DraftSampling
    seed: int
    # Saguaro sampling: at each place of a draft, so many of the likeliest tokens get their probability times `scale`.
    scaled: tuple[int, ...] = ()
    scale: float = 1.0


class Ask(NamedTuple):
    """It asks for drafts after a text or, given a `fan_out`, after the likely outcomes of verifying `under_test`."""

    key: Key
    known: int  # how many tokens of the text the drafter should have from earlier asks
    tokens: list[int]  # the rest of it
    depth: int
    vocabulary_size: int  # the target's
    context: int | None = None  # the most tokens of a prompt to read
    under_test: TokenPath = ()
    fan_out: tuple[int, ...] = ()  # how many bonus tokens to guess, for each number of accepted drafts
    sampling: Sampling | None = None

    @property
    def length(self) -> int:
        """It numbers the sequence's rounds, since each adds to the text."""
        return self.known + len(self.tokens)


class Step(NamedTuple):
    """One token of a draft, with the drafter's distribution for its place."""

    token: int
    listed: tuple[int, ...]  # the likeliest tokens. A sampled draft was drawn from these alone
    probs: tuple[float, ...]
    logits: tuple[float, ...] = ()
    is_sampled: bool = False


class Reply(NamedTuple):
    key: Key
    length: int  # of the text in its ask
    drafts: dict[TokenPath, list[Step]] | None  # by the tokens after that text; None if the drafter lacks its start


class Answer(NamedTuple):
    replies: list[Reply]
    seconds: float = 0.0  # that the drafter worked on them
    is_overloaded: bool = False

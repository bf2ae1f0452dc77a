"""Speculative speculative decoding, or Saguaro (arXiv 2603.03251): drafts for many outcomes at once."""

from typing import Any

from ...core.tree import MAX_NODES, TokenPath
from ..remote import RemoteDrafter
from ..remote.ahead import AheadProposer
from ..remote.messages import Ask
from ..remote.proposer import RemoteState
from ..remote.times import MOST_DEPTH

MOST_FAN_OUT = 64


def shares(acceptance: float, drafts: int, total: int) -> list[float]:
    """If misses fall as 1 / guesses, each outcome's best share is in proportion to the root of its probability."""
    roots = [(acceptance**count * (1 - acceptance if count < drafts else 1)) ** 0.5 for count in range(drafts + 1)]
    return [total * root / sum(roots) for root in roots]


def rounded(wanted: list[float]) -> tuple[int, ...]:
    """With the same sum."""
    counts = [int(one) for one in wanted]
    for place in sorted(range(len(wanted)), key=lambda at: counts[at] - wanted[at])[: round(sum(wanted)) - sum(counts)]:
        counts[place] += 1
    return tuple(counts)


class SsdProposer(AheadProposer):
    drafter: "SsdDrafter"

    def fan_out(self, drafts: int) -> tuple[int, ...]:
        fitting = (MAX_NODES - 2 * MOST_DEPTH) // self.drafter.depth()  # in one tree of the draft model
        return rounded(shares(self.times.acceptance, drafts, min(self.drafter.fan_out, fitting)))

    def ask(self, state: RemoteState, under_test: TokenPath = (), fan_out: tuple[int, ...] = ()) -> Ask:
        ask = super().ask(state, under_test, fan_out)
        if ask.sampling is None:
            return ask
        # One more than the guesses, since the drafted token is never among them.
        scaled = tuple(count + 1 for count in self.fan_out(ask.depth))
        return ask._replace(sampling=ask.sampling._replace(scaled=scaled, scale=self.drafter.saguaro))


class SsdDrafter(RemoteDrafter):
    proposer_kind = SsdProposer

    def __init__(self, *arguments: Any, fan_out: int = 16, saguaro: float = 1.0, **options: Any) -> None:
        if type(fan_out) is not int or not 1 <= fan_out <= MOST_FAN_OUT:
            raise ValueError(f"`fan_out` must be a whole number from 1 to {MOST_FAN_OUT}, not {fan_out!r}.")
        if type(saguaro) not in (int, float) or not 0 < saguaro <= 1:
            raise ValueError(f"`saguaro` must be a factor above 0 and at most 1, not {saguaro!r}.")
        self.fan_out, self.saguaro = fan_out, saguaro
        super().__init__(*arguments, **options)

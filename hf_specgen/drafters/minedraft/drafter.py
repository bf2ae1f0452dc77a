"""MineDraft (arXiv 2603.18016): one half of the sequences is drafted for while the other half is verified."""

from collections.abc import Mapping
from time import perf_counter

from ...core.stats import Waits
from ...core.tree import Tree
from ...runner import Batch
from ..remote import RemoteDrafter
from ..remote.proposer import RemoteProposer, RemoteState
from ..remote.times import Median

FEWEST_SAMPLES = 3
RETRY_ROUNDS, RETRY_LENGTH = 128, 4  # of every so many rounds, the last few try the slower way again


class MineDraftProposer(RemoteProposer):
    """The groups are not fixed: those that have waited longest go next, so the two stay balanced as sequences end."""

    drafter: "MineDraftDrafter"

    def __init__(self, drafter: "MineDraftDrafter", target: Batch | None) -> None:
        super().__init__(drafter, target)
        self._ran: dict[int, int] = {}  # the number of each sequence's latest round
        self._round, self._is_drafting = 0, False
        self._ways: tuple[bool | None, ...] = (None, None)  # whether each of the last two rounds was split
        self._clock, self._size = 0.0, (0, 0)  # the last round's start, its size class and its sequences

    def in_turn(self, keys: list[int]) -> list[int]:
        self._learn()
        can_split = len(keys) > 1 and self._is_drafting and self.connection.is_up
        is_split, turn = can_split and self._splits(len(keys)), keys
        if is_split:
            waited = sum(self._ran.get(key, -1) < self._round for key in keys)
            count = min(max(waited, len(keys) // 2), -(-len(keys) // 2))
            turn = sorted(keys, key=lambda key: self._ran.get(key, -1))[:count]
            for group in (turn, [key for key in keys if key not in turn]):
                states = [self.states[key] for key in group if key in self.states]
                self.send({state: self.ask(state) for state in states if not state.expects_draft})
        self._ways, self._size = (self._ways[1], is_split if can_split else None), (len(keys).bit_length(), len(turn))
        return turn

    def _learn(self) -> None:
        """A round is timed only after one of the same way, since the first one has to fill the pipeline."""
        start, self._clock = self._clock, perf_counter()
        if self._ways[0] == (way := self._ways[1]) and way is not None:
            self.drafter.seconds.setdefault((self._size[0], way), Median()).add((self._clock - start) / self._size[1])

    def _splits(self, sequences: int) -> bool:
        """Halves need twice the passes, which pays only if a pass of half the rows is shorter."""
        if self.drafter.mode != "auto":
            return self.drafter.mode == "parallel"
        split, whole = (self.drafter.seconds.get((sequences.bit_length(), way), Median()) for way in (True, False))
        if min(len(split.recent), len(whole.recent)) < FEWEST_SAMPLES:
            return len(split.recent) < FEWEST_SAMPLES
        return (split.value < whole.value) != (self._round % RETRY_ROUNDS >= RETRY_ROUNDS - RETRY_LENGTH)

    def was_asked_ahead(self, state: RemoteState) -> bool:
        return bool(self._ways[1])

    def submit(self, trees: Mapping[int, Tree]) -> Waits:
        self._round, self._is_drafting = self._round + 1, bool(self.drafted)
        self._ran = {key: self._round if key in trees else self._ran.get(key, -1) for key in self.states}
        if not self.drafted:
            self._ways = None, None
        return super().submit(trees)


class MineDraftDrafter(RemoteDrafter):
    proposer_kind = MineDraftProposer
    drafts_ahead = False

    def reset(self) -> None:
        super().reset()
        self.seconds: dict[tuple[int, bool], Median] = {}  # for each row of a round, by size class and way

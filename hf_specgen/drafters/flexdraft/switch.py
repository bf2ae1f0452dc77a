"""Chooses between mask rows in the verifying pass and a pass of their own, by what each has lately cost."""

from statistics import median

from ...utils.pickles import copy_attributes

SAMPLES, FEWEST_SAMPLES = 5, 2
RETRY_SHARE = 0.005  # of decoding time, which may go to trying the dearer mode again


class ModeSwitch:
    """Threads share it without a lock: at worst an update is lost."""

    __getstate__ = copy_attributes

    def __init__(self) -> None:
        self._seconds: dict[tuple[bool, int], tuple[float, ...]] = {}  # by mode, and by the size class of its groups
        self._credit = 0.0

    def is_parallel(self, sequences: int, nodes: int) -> bool:
        """The parallel mode needs a group for each node, and the sequential mode one for each sequence."""
        parallel, sequential = (self._seconds.get(_key(*one), ()) for one in ((True, nodes), (False, sequences)))
        if len(sequential) < FEWEST_SAMPLES:
            return False
        if len(parallel) < FEWEST_SAMPLES:
            return not self._fewer_nodes_lose(nodes, median(sequential)) or self._may_retry(2 * median(sequential))
        excess = median(parallel) - median(sequential)
        return (excess < 0) != self._may_retry(max(median(parallel), median(sequential)))

    def learn(self, is_parallel: bool, groups: int, seconds: float) -> None:
        key = _key(is_parallel, groups)
        self._seconds[key] = (*self._seconds.get(key, ()), seconds)[-SAMPLES:]

    def count_pass(self, seconds: float) -> None:
        self._credit = min(self._credit + RETRY_SHARE * seconds, 2 * seconds)

    def _fewer_nodes_lose(self, nodes: int, sequential: float) -> bool:
        known = [self._seconds.get((True, size), ()) for size in range(_key(True, nodes)[1])]
        return any(len(own) >= FEWEST_SAMPLES and median(own) > sequential for own in known)

    def _may_retry(self, seconds: float) -> bool:
        if can_pay := self._credit > seconds:
            self._credit = 0.0
        return can_pay


def _key(is_parallel: bool, groups: int) -> tuple[bool, int]:
    return is_parallel, groups.bit_length()

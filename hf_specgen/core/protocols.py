"""What the engine, the drafters and the verifiers know of each other. A sequence is named by an integer key."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Generator, Tensor

from .constraint import Constraint
from .device_drafts import DeviceDrafts
from .device_sampling import Warp
from .draft_budget import DraftBudget
from .draft_sampling import DraftSampling
from .stats import Waits
from .suffix_array import SuffixArray
from .top_k import TopK
from .tree import TokenPath, Tree


@dataclass(frozen=True)
class DraftRequest:
    """What a drafter is told about a new sequence."""

    prompt: list[int]  # empty if the call was given embeddings
    encoder_inputs: dict[str, Tensor] | None = None
    sampling: DraftSampling | None = None  # set if the verifier needs sampled drafts instead of the likeliest ones
    generator: Generator | None = None  # None is PyTorch's global generator
    # What the target would emit after these paths if it had these logits; None if simply their argmax, or unknown.
    preview: Callable[[Tensor, Sequence[TokenPath]], list[TopK]] | None = None
    warp: Warp | None = None  # its sampling settings, if its tokens are sampled on the device
    prediction: SuffixArray | None = None  # text that the caller expects the answer to resemble
    constraints: Sequence[Constraint] = ()
    user: Hashable = None  # whose tables it reads and adds to
    may_continue: bool = False  # whether a later sequence can start from this one's keys and values


class ScoredTree(NamedTuple):
    """One sequence's tree, with the target's output for each node."""

    key: int
    tree: Tree
    logits: Tensor  # [nodes, vocabulary], before any logits processor
    argmax: list[int]  # -1 where it has to be read from `logits`: many tokens tie, or one is not a number
    top_k: Sequence[TopK]
    last_states: Tensor | None = None  # [nodes, hidden size]: the input of the output head, if it was asked for
    aux_states: Tensor | None = None  # of the nodes; in a sequence's first pass, of its whole prompt
    chosen: list[int] | None = None  # the token to emit after each node, if the device chose it; -1 where it could not

    def aux_states_along(self, path: list[int]) -> Tensor | None:
        if self.aux_states is None or len(self.tree) == 1:
            return self.aux_states
        return torch.stack([self.aux_states[node] for node in path])  # a list of indices would be uploaded


class AcceptedPath(NamedTuple):
    nodes: list[int]  # root first
    tokens: list[int]  # the token that was emitted after each of them


class VerifyResult(NamedTuple):
    """What a drafter learns from a pass."""

    tree: Tree  # as it was scored, which may be smaller than it was proposed
    path: list[int]  # the accepted nodes, root first
    tokens: list[int]  # the token that was emitted after each of them
    top_k: Sequence[TopK]  # the target's likeliest tokens after every node, including the rejected ones
    aux_states: Tensor | None = None  # [tokens, layers × hidden size], of the path or, at first, of the prompt


class Sampler(Protocol):
    """Turns logits into emitted tokens for one sequence, or for several that advance in step."""

    generator: Generator | None
    takes_argmax: bool
    warp: Warp | None

    def draw_noise(self, rows: Tensor) -> None: ...

    @property
    def finished(self) -> bool: ...

    @property
    def keeps_scores(self) -> bool: ...

    @property
    def can_look_ahead(self) -> bool: ...

    def is_padding(self, member: int) -> bool: ...

    def process(self, logits: Tensor) -> Tensor: ...

    def process_in_two(self, logits: Tensor) -> tuple[Tensor, Tensor]: ...

    def look_ahead(self, logits: Tensor, tokens: Sequence[int]) -> Tensor: ...

    def sample(self, scores: Tensor) -> list[int]: ...

    def emit(self, tokens: Sequence[int]) -> list[int]: ...


class Verifier(Protocol):
    draft_sampling: DraftSampling | None

    @property
    def runs_on_device(self) -> bool: ...

    def verify(self, scored: Sequence[ScoredTree], sampler: Sampler) -> list[AcceptedPath]: ...


class Proposer(Protocol):
    """A drafter at work for one engine.

    A step calls `in_turn`, then `propose` if there is any budget, then `submit`, and `observe` after its pass.
    A drafter that runs elsewhere starts work in `in_turn` or `submit`, and collects it in a later `propose`.
    """

    branches: bool

    @property
    def device_drafts(self) -> DeviceDrafts | None:
        """What the last `propose` has left to the device."""

    def add(self, key: int, request: DraftRequest) -> None: ...

    def is_sure(self, key: int) -> bool:
        """Whether this sequence has drafts that are nearly certain, and need no work of the drafter."""

    def in_turn(self, keys: list[int]) -> list[int]:
        """Those of these sequences that take part in the next pass: at least one."""

    def catch_up(self) -> None: ...

    def propose(self, budgets: Mapping[int, DraftBudget]) -> Mapping[int, Tree | Exception]:
        """An exception in place of a tree ends that sequence, and no other."""

    def submit(self, trees: Mapping[int, Tree]) -> Waits:
        """These trees are about to be scored. Returns what this round had to wait for."""

    def observe(self, key: int, result: VerifyResult) -> None: ...

    def learn_deferred(self) -> None: ...

    def remove(self, key: int) -> None: ...


class RoundWork(NamedTuple):
    """What a batch that replays CUDA graphs can do besides scoring."""

    samplers: Mapping[int, Sampler]  # of the sequences whose tokens the device may choose
    drafts: DeviceDrafts | None
    meanwhile: Callable[[], None]  # for the host, while it would otherwise wait

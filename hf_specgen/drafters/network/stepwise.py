"""Networks that draft one token at a time, from the target's hidden state at first, and then from their own."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...core.tree import TokenPath
from ...hf.config import with_attention_backend
from ...utils.machine import send
from ..base import DraftOutput
from .drafter import NetworkDrafter, NetworkState


class Round:
    """One sequence's steps so far. Their keys are dropped with it: accepted tokens are read again, with true states."""

    def __init__(self, start: Tensor) -> None:
        self.start = start  # the state that the root is paired with
        self.states: dict[TokenPath, Tensor] = {}  # those that the nodes hand on, in the order in which they ran
        self.keys_values: Tensor | None = None  # of the same nodes


class Step(NamedTuple):
    """The nodes of all sequences, one after the other."""

    states: Tensor  # of their parents
    tokens: Tensor
    positions: Tensor
    paths: Mapping[NetworkState, list[TokenPath]]

    @property
    def sizes(self) -> list[int]:
        return [len(own) for own in self.paths.values()]

    def ancestors(self, state: NetworkState) -> Tensor:
        """[nodes, nodes that ran before + nodes], where a node counts as its own ancestor."""
        columns = [*state.scratch.states, *self.paths[state]]
        return send([[path[: len(one)] == one for one in columns] for path in self.paths[state]], self.tokens.device)


class StepwiseDrafter(NetworkDrafter):
    """A step runs the network once, for the nodes of all sequences. Trees grow best-first, not level by level."""

    max_depth = 8
    paths_per_step = 10

    @abstractmethod
    def step(self, network: Any, step: Step) -> tuple[Tensor, Tensor]:
        """The input of the output head, and the states for the nodes' children."""

    def start_states(self, network: Any, aux_states: Tensor) -> Tensor:
        return aux_states

    def position(self, state: NetworkState, path: TokenPath) -> int:
        return state.cache.end - 1 + len(path)

    def next_logits(self, paths: Mapping[NetworkState, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        self.read(list(paths))
        with next(iter(paths)).with_kernels(self.modules) as modules:
            if starting := [state for state, own in paths.items() if own == [()]]:
                self._start_rounds(modules.network, starting)
            nodes = [(state, path) for state, own in paths.items() for path in own]
            parents = torch.stack([one.scratch.states[path[:-1]] if path else one.scratch.start for one, path in nodes])
            numbers = [((path or state.tokens)[-1], self.position(state, path)) for state, path in nodes]
            tokens, positions = send(numbers, parents.device).T
            step = Step(parents, tokens, positions, paths)
            normed, states = self.step(modules.network, step)
            logits = modules.network.logits(normed, modules.head)
        output = self.output(self.adapted(logits, normed, dict(zip(paths, step.sizes, strict=True))), normed)
        for (state, path), own in zip(nodes, states, strict=True):
            state.scratch.states[path] = own
        return dict(zip(paths, output.split(step.sizes), strict=True))

    def _start_rounds(self, network: Any, states: Sequence[NetworkState]) -> None:
        starts = self.start_states(network, torch.cat([state.cache.newest_aux_states for state in states]))
        for state, start in zip(states, starts, strict=True):
            state.scratch = Round(start)


def attention_backend_for(state: NetworkState, config: Any) -> str:
    """Our attention kernel under a mask, if the target's batch has one."""
    operators = state.place and state.place[0].operators
    return (operators and operators.attention_name(with_attention_backend(config, "sdpa"))) or "sdpa"

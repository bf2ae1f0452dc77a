"""What drafting networks share on the device: a KV pool, and reading the target's newest states into it."""

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ...core.device_drafts import Buffer, Prepared, Tensors
from ...hf.fingerprint import fingerprint, frozen
from ...runner.flat_attention import attend_padded
from ...runner.flat_pass import PoolPass
from ...runner.kv_pool import LayerShape
from ...runner.replay import ReplayBatch
from ..device import DeviceSteps, Plan
from .drafter import NetworkDrafter, NetworkState
from .kv_cache import PooledKVCache


class Context(NamedTuple):
    """Of each row, after its unread states have been read."""

    oldest: Tensor  # slots
    end: Tensor
    position: Tensor  # that `end` stands for
    newest_aux_states: Tensor


class NetworkSteps(DeviceSteps):
    has_layers: bool  # see `PooledKVCache`

    def __init__(self, drafter: NetworkDrafter, target: ReplayBatch) -> None:
        self.drafter, self.network, self._operators = drafter, drafter.modules.network, target.operators
        self.max_depth, self.tokens = drafter.max_depth, drafter.draft_tokens
        self.logit_count, weight, layer = (
            len(drafter.modules.head.weight),
            self.network.fc.weight,
            self.network.config.layer,
        )
        shape = LayerShape(layer.num_key_value_heads, layer.head_dim, layer.head_dim, weight.dtype, weight.device, None)
        self._pool, rotary = target.draft_pool(shape, len(self.network.layers)), self.network.rotary
        rotary.frequencies = rotary.frequencies.to(weight.device)
        others = frozen([drafter.shared.embedding, self.tokens, rotary.frequencies])
        self._frozen: Hashable = (type(self), fingerprint(drafter.modules), repr(self.network.config), others)

    @classmethod
    def of(cls, drafter: NetworkDrafter, target: ReplayBatch) -> Self | None:
        """None if a damaged draft vocabulary could give a node equal children, or a token that the target lacks."""
        drafter.follow_model()
        if (tokens := drafter.draft_tokens) is not None:
            distinct = tokens.unique()
            if len(distinct) < len(tokens) or distinct[0] < 0 or distinct[-1] >= target.vocabulary_size:
                return None
        return cls(drafter, target)

    @property
    def frozen(self) -> Hashable:
        return self._frozen

    def add(self, key: int, state: NetworkState) -> None:
        state.cache = PooledKVCache(self._pool, key, self.has_layers)

    def remove(self, key: int) -> None:
        self._pool.regions.pop(key, None)

    @abstractmethod
    def scratch_slots(self, plan: Plan) -> int:
        """How many a round needs after the text."""

    @abstractmethod
    def keys_values(self, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        """[layers, 2, groups, tokens, head size]."""

    def prepare(self, states: Sequence[NetworkState], plan: Plan, buffer: Buffer) -> Prepared:
        most, weight = self.max_depth + 1, self.network.fc.weight  # no accepted path is longer
        following = {state: state.start_reading(self._count_unread(state, most)) for state in dict.fromkeys(states)}
        room = most + self.scratch_slots(plan)
        self._pool.reserve({_key(state): range(state.cache.first, state.cache.end + room) for state in following})

        self._aux_states = buffer("unread states", (plan.rows * most, weight.shape[1]), weight.dtype)
        parts = [part for state in following for part in state.unread]
        torch.cat(parts, out=self._aux_states[: sum(map(len, parts))])
        rows, start = {}, 0
        for state, tokens in following.items():
            origin, cache = self._pool.regions[_key(state)].origin, state.cache
            own = [origin + cache.first, origin + cache.end, cache.end, start, len(tokens)]
            rows[state], start = [*own, *tokens, *[0] * (most - len(tokens))], start + len(tokens)
        arrays = {"draft context": np.array([rows[state] for state in states])}
        return Prepared(self._pool.address, arrays, max(len(state.cache) for state in following) + room)

    def _count_unread(self, state: NetworkState, most: int) -> int:
        """A round reads at least one state and at most `most`. If more have piled up, they are read eagerly first."""
        if not 0 < state.unread_count <= most:
            self.drafter.read([state])
            state.unread = [state.cache.newest_aux_states]
            state.cache.end -= 1
        return state.unread_count

    def read(self, inputs: Tensors) -> Context:
        """A row with few unread states repeats its last, into slots that the drafts then overwrite."""
        (oldest, slot, position, start, count), following = (
            inputs["draft context"].T[:5],
            inputs["draft context"][:, 5:],
        )
        steps = torch.arange(following.shape[1], device=following.device)
        aux_states = self._aux_states[start[:, None] + steps.minimum(count[:, None] - 1)]
        new = self.keys_values(aux_states.flatten(0, 1), following.flatten(), (position[:, None] + steps).flatten())
        for pooled, states in zip(self._pool.buffers, new.unbind(1), strict=True):
            pooled[:, 0].index_copy_(2, (slot[:, None] + steps).flatten(), states)
        return Context(oldest, slot + count, position + count, aux_states[:, -1])

    def attend(self, layer: int, queries: Tensor, own: Tensor, plan: PoolPass) -> Tensor:
        """From [tokens, heads, size] and [2, groups, tokens, size] to [tokens, heads × size]."""
        (keys, values), query = self._pool.by_layer[layer], queries.transpose(0, 1)[None]
        keys.index_copy_(2, plan.slots, own[:1])
        values.index_copy_(2, plan.slots, own[1:])
        layout = plan.trees
        assert layout is not None
        found = self._operators.flat_attention(query, keys, values, layout, query.shape[3] ** -0.5, None)
        return (attend_padded(_sdpa, query, keys, values, layout) if found is None else found)[0].flatten(1)

    def finish(self, states: Sequence[NetworkState]) -> None:
        for state in states:
            state.cache.end += state.unread_count
            state.cache.newest_aux_states, state.unread = state.unread[-1][-1:], []


def _key(state: NetworkState) -> int:
    assert isinstance(state.cache, PooledKVCache)
    return state.cache.key


def _sdpa(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True).transpose(1, 2)

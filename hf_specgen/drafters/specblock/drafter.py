"""SpecBlock as a tree drafter."""

from collections.abc import Mapping, Sequence
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ...core.draft_budget import DraftBudget
from ...core.protocols import DraftRequest
from ...core.top_k import as_top_k, largest
from ...core.tree import MAX_NODES, TokenPath
from ...networks.layers import attend
from ...networks.specblock import BRANCHING, RANKED_LOGITS, sees_blocks
from ...utils.machine import send
from ..base import DraftOutput
from ..network.drafter import BACKLOG, NetworkDrafter, NetworkState
from .blocks import Blocks

READ_TOGETHER = 256  # slots
FEW_SLOTS = 48
MOST_BLOCKS = 8


class SpecBlockState(NetworkState):
    """The state before the root always stays unread, since the round's first block starts from it."""

    budget: DraftBudget | None = None  # of this round, unless its drafts are sampled

    def wants_network(self, budget: DraftBudget) -> bool:
        self.budget = budget
        return super().wants_network(budget)


class SpecBlockDrafter(NetworkDrafter):
    """SpecBlock (arXiv 2605.07243). Lossless. One pass of the network runs the blocks of all sequences."""

    method = "specblock"
    paths_per_step = MAX_NODES

    def __init__(self, model: Any, *arguments: Any, blocks: int = 2, **options: Any) -> None:
        """`blocks` is how many may follow each other along one path."""
        if type(blocks) is not int or not 1 <= blocks <= MOST_BLOCKS:
            raise ValueError(f"`blocks` must be a whole number from 1 to {MOST_BLOCKS}, not {blocks!r}.")
        self._blocks = blocks
        super().__init__(model, *arguments, **options)

    def reset(self) -> None:
        super().reset()
        self._growth_seconds = 0.0

    @property
    def max_depth(self) -> int:
        return self._blocks * self.modules.network.config.drafts

    def begin(self, request: DraftRequest) -> NetworkState:
        return SpecBlockState(request, self)

    def keys_values(self, network: Any, aux_states: Tensor, following: Tensor, positions: Tensor) -> Tensor:
        raise TypeError("SpecBlock's keys and values depend on the earlier ones.")

    def read(self, states: Sequence[NetworkState]) -> None:
        self.follow_model()
        with states[0].with_kernels(self.modules) as modules:
            most = READ_TOGETHER // modules.network.config.context_slots
            while counts := {one: min(one.unread_count - 1, most) for one in states if one.unread_count > 1}:
                self._run_text(modules.network, counts, is_context=True)

    def next_logits(self, paths: Mapping[Any, list[TokenPath]]) -> dict[NetworkState, DraftOutput]:
        """The first step of a round runs all blocks that seem worth it. Later ones only look their slots up."""
        if starting := [state for state, own in paths.items() if own == [()]]:
            self._start(starting)
        # A sampled draft needs a distribution after every node.
        sampled = {state: own for state, own in paths.items() if state.request.sampling is not None}
        self._grow({one: [path for path in own if path not in one.scratch.slots] for one, own in sampled.items()})
        return {state: state.scratch.after(own) for state, own in paths.items()}

    def _start(self, states: list[SpecBlockState]) -> None:
        if late := [state for state in states if state.unread_count > BACKLOG]:
            self.read(late)
        self.follow_model()
        with states[0].with_kernels(self.modules) as modules:
            found = self._run_text(modules.network, {state: state.unread_count for state in states}, is_context=False)
            for state in states:
                state.scratch = Blocks()
            self._add_blocks(modules, {state: [()] for state in states}, *found)
        self._growth_seconds *= 0.98  # so that one slow pass cannot rule out all later ones
        for _ in range(self._blocks - 1):
            budgets = {state: state.budget for state in states if state.budget is not None}
            starts = {state: state.scratch.starts(budget, self.max_depth) for state, budget in budgets.items()}
            gain, began = sum(sum(own.values()) for own in starts.values()), perf_counter()
            if not gain or not next(iter(budgets.values())).is_worth(gain, self._growth_seconds):
                return
            self._grow({state: list(own) for state, own in starts.items()})
            self._growth_seconds = perf_counter() - began

    def _run_text(self, network: Any, counts: Mapping[Any, int], is_context: bool) -> tuple[Tensor, Tensor]:
        """Runs the blocks at so many unread positions, and caches all but the root's. Returns each text's last."""
        config, device = network.config, network.like.device
        features, numbers = [], []
        for state, count in counts.items():
            unread = self.as_input(torch.cat(state.unread))
            tokens = state.start_reading(len(unread))[:count]
            features.append(unread[:count])
            numbers += [(token, state.cache.end + 1 + index) for index, token in enumerate(tokens)]
            state.unread = [unread[count - (not is_context) :].clone()]
        slots = config.context_slots if is_context else config.drafts
        masks = [sees_blocks(count, slots, config.context_slots, device) for count in counts.values()]
        attention = _Attention(counts, masks, earlier=[None] * len(counts))
        conditions = network.fc(torch.cat(features))
        hidden, keys_values = network(conditions, *send(numbers, device).T, self.shared, attention, is_context)
        ends: list[Any] = []
        for state, own in zip(counts, keys_values.split(list(counts.values()), dim=3), strict=True):
            # A position's slots lie side by side, so that the cache has one entry for each position.
            state.cache.add(own[:, :, :, : None if is_context else -1, : config.context_slots].flatten(-2))
            ends.append(counts[state] + (ends[-1] if ends else -1))
        return hidden[ends], keys_values[:, :, :, ends]

    def _grow(self, starts: Mapping[Any, list[TokenPath]]) -> None:
        """Each further block has the positions of the first one, as in the authors' training."""
        if not (starts := {state: own for state, own in starts.items() if own}):
            return
        drafts, device = self.modules.network.config.drafts, self.modules.network.like.device
        conditions, numbers, masks = [], [], []
        for state, own in starts.items():
            blocks, parents = state.scratch, [state.scratch.slots[path[:-1]] for path in own]
            conditions += [blocks.states[parent.sees[-1]] for parent in parents]
            numbers += [(path[-1], state.cache.end + 1) for path in own]
            leads = send([[slot in one.sees for slot in range(len(blocks.states))] for one in parents], device)
            masks.append(torch.cat([leads.repeat_interleave(drafts, 0), sees_blocks(len(own), drafts, 0, device)], 1))
        counts = {state: len(own) for state, own in starts.items()}
        attention = _Attention(counts, masks, [state.scratch.keys_values for state in starts])
        with next(iter(starts)).with_kernels(self.modules) as modules:
            found = modules.network(torch.stack(conditions), *send(numbers, device).T, self.shared, attention)
            self._add_blocks(modules, starts, *found)

    def _add_blocks(
        self, modules: Any, starts: Mapping[Any, list[TokenPath]], hidden: Tensor, keys_values: Tensor
    ) -> None:
        network, drafts = modules.network, hidden.shape[1]
        normed, sizes = network.norm(hidden.flatten(0, 1)), {state: len(own) * drafts for state, own in starts.items()}
        logits = self.adapted(network.logits(normed, modules.head).float(), normed, sizes)
        output, (top, places) = self.output(logits, normed), largest(logits, RANKED_LOGITS)
        tokens = places if self.draft_tokens is None else self.draft_tokens[places]
        top_k = as_top_k(tokens, (top - logits.logsumexp(dim=-1, keepdim=True)).exp())
        counts = [BRANCHING[rank] for rank in network.rank_logits(normed, top).argmax(dim=-1).tolist()]
        row = 0
        for state, new in zip(starts, keys_values.flatten(3, 4).split(list(sizes.values()), dim=3), strict=True):
            blocks = state.scratch
            blocks.keys_values = torch.cat([blocks.keys_values, new], dim=3) if blocks.states else new
            for path in starts[state]:
                counts[row] = counts[row] if path else RANKED_LOGITS  # the root always branches fully
                blocks.states += hidden[row // drafts].unbind()
                blocks.add(path, output, row, list(zip(top_k, counts, strict=True))[row : row + drafts])
                row += drafts


class _Attention:
    """Each sequence's slots attend to its cache, and under its mask to any `earlier` slots and to each other."""

    def __init__(self, counts: Mapping[Any, int], masks: list[Tensor], earlier: Sequence[Tensor | None]) -> None:
        self._counts, self._masks, self._earlier = counts, masks, earlier

    def __call__(self, layer: int, queries: Tensor, new: Tensor) -> Tensor:
        sizes, outputs = list(self._counts.values()), []
        parts = self._counts, queries.split(sizes), new.split(sizes, dim=2), self._masks, self._earlier
        for state, part, own, mask, earlier in zip(*parts, strict=True):
            own = own.flatten(2, 3) if earlier is None else torch.cat([earlier[layer], own.flatten(2, 3)], dim=2)
            context = own[:, :, :0]
            if len(state.cache):
                context = state.cache.keys_values[layer].unflatten(-1, (-1, own.shape[-1])).flatten(2, 3)
            part = part.flatten(0, 1)
            outputs.append(
                _attend_many(part, context, own, mask)
                if len(part) > FEW_SLOTS
                else attend(part[None], context, own[:, :, None], None, mask)[0]
            )
        return torch.cat(outputs).unflatten(0, queries.shape[:2])


def _attend_many(queries: Tensor, context: Tensor, own: Tensor, sees_own: Tensor) -> Tensor:
    """It copies the context, but never holds the scores of all heads."""
    keys, values = torch.cat([context, own.to(context)], dim=2)[:, None]
    mask = torch.nn.functional.pad(sees_own, (context.shape[2], 0), value=True)
    heads = queries.transpose(0, 1)[None].to(keys)
    attended = torch.nn.functional.scaled_dot_product_attention(heads, keys, values, mask, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten(1).to(queries)

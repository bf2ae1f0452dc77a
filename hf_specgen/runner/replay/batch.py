"""A flat batch whose rounds are replays of CUDA graphs."""

import sys
from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.device_drafts import Arrays, DeviceDrafts, Tensors
from ...core.device_sampling import Warp, sorted_tokens, warp_table
from ...core.fixed_layout import MaskSize
from ...core.protocols import RoundWork, Sampler, ScoredTree
from ...core.top_k import LazyTopK
from ...core.tree import Tree
from ...hf.fingerprint import fingerprint
from ...utils.machine import free_memory
from ..aux_states import AuxStates
from ..flat_batch import FlatBatch
from ..flat_pass import PoolPass
from ..graphs import Graphs, NotRecorded
from ..kv_pool import KVPool, LayerShape
from .inputs import PaddedRound
from .refusals import Refusals
from .round import DeviceRound

WIDTHS = (1, 4, 8, 16, 32, 64, 96, 128, 192, 256, 320, 384, 512, 640, 768, 1024)  # tokens in a pass
MOST_TOKENS = WIDTHS[-1]  # beside a larger pass, launching its operators takes little time
# When the pool grows, its graphs are lost. So it starts with room for the model's whole context, within these limits.
LEAST_SLOTS, MEMORY_SHARE = 8192, 1 / 16
_NO_WORK = RoundWork({}, None, lambda: None)


class ReplayBatch(FlatBatch):
    """Passes that read prompts run eagerly, and so do all others once a recording has failed."""

    replays = True

    def __init__(self, *arguments: Any, refusals: Refusals, code: Hashable) -> None:
        """`code` stands for the functions that a pass runs."""
        super().__init__(*arguments)
        self.refusals, self._code = refusals, code
        matmul = torch.backends.cuda.matmul
        precision = getattr(matmul, "fp32_precision", None) or matmul.allow_tf32
        self.frozen = (code, fingerprint(self.call.model), precision)  # all of the model that a graph depends on
        # If a weight is replaced while this batch is open, its graphs must not read freed memory.
        self._weights = [one.detach() for one in chain(self.call.model.parameters(), self.call.model.buffers())]
        self.logit_count = 0  # of a token, as the last eager pass showed; a config may name another number
        self._walked: dict[int, list[int]] = {}  # the paths whose keys the last replay has moved
        if self._workspace.graphs is None:
            self._workspace.graphs = Graphs(self.device)
            slots = int(MEMORY_SHARE * free_memory(self.device)) // sum(pool.slot_bytes for pool in self.pools)
            for pool in self.pools:
                pool.start_with(min(slots, max(pool.shape.window or self._position_limit * 9 // 8, LEAST_SLOTS)))

    @property
    def max_depth(self) -> int:
        """Of a replayed tree: all of a node's ancestors must lie within its sliding window."""
        return min(pool.shape.window or sys.maxsize for pool in self.pools) - 1

    def draft_pool(self, shape: LayerShape, layers: int) -> KVPool:
        """For a drafting network's keys and values. It is kept with the graphs, so its address is too."""
        pools = self._workspace.draft_pools
        if (shape, layers) not in pools:
            pool = pools[shape, layers] = KVPool(shape, list(range(layers)))
            room = int(MEMORY_SHARE * free_memory(self.device)) // pool.slot_bytes
            pool.start_with(min(room, max(own.slots for own in self.pools)))
        return pools[shape, layers]

    def score(
        self, trees: Mapping[int, Tree], chunks: Mapping[int, int] | None = None, work: RoundWork | None = None
    ) -> dict[int, ScoredTree]:
        work, self._walked, self.recording_seconds = work or _NO_WORK, {}, 0.0
        if work.drafts is not None and all(len(trees[key]) == 1 for key in work.drafts.keys):
            work = work._replace(drafts=None)
        if not chunks and self._can_replay(trees):
            try:
                return self._replay(trees, work)
            except NotRecorded as refusal:
                self._refuse(str(refusal), work.drafts)
        if work.drafts is not None:  # their trees only stand for a size
            trees = {key: tree.first(1) if key in work.drafts.keys else tree for key, tree in trees.items()}
        scored = super().score(trees, chunks)
        self.logit_count = next((one.logits.shape[1] for one in scored.values()), self.logit_count)
        return scored

    def _can_replay(self, trees: Mapping[int, Tree]) -> bool:
        return (
            self.replays
            and self.logit_count > 0
            and 0 < sum(map(len, trees.values())) <= MOST_TOKENS
            and max(max(tree.depths) for tree in trees.values()) <= self.max_depth
            and not any(self._rows[key].prompt_states for key in trees)
        )

    def _refuse(self, reason: str, drafts: DeviceDrafts | None) -> None:
        if drafts is not None:
            drafts.refuse(reason)
        else:
            self.replays, self._workspace.graphs = False, None
            self.refusals.fail(self._code, reason)

    def _replay(self, trees: Mapping[int, Tree], work: RoundWork) -> dict[int, ScoredTree]:
        graphs, drafts, sizes = self._workspace.graphs, work.drafts, tuple(map(len, trees.values()))
        assert graphs is not None
        round_ = PaddedRound.of(tuple(trees), sizes, WIDTHS[bisect_left(WIDTHS, sum(sizes))])
        lengths = [self.length(key) for key in trees]
        self.reserve({key: length + count for key, length, count in zip(trees, lengths, round_.counts, strict=True)})
        graphs.follow((self.frozen, *[pool.address for pool in self.pools]))

        drafted = () if drafts is None else drafts.keys
        samplers = {key: one for key, one in work.samplers.items() if key in drafted or _can_walk(trees[key])}
        arrays = round_.tree_arrays(trees, [key not in samplers for key in trees], drafts)
        arrays["positions"] = np.concatenate([np.atleast_1d(self.position(key)) for key in trees], -1)[..., round_.rows]
        for index, pool in enumerate(self.pools):
            arrays[f"slots {index}"], arrays[f"spans {index}"] = round_.pool_arrays(pool, lengths)
        prepared = None if drafts is None else drafts.prepare(trees, graphs.buffer)
        arrays |= prepared.arrays if prepared else {}
        depths = {key: max(tree.depths) for key, tree in trees.items()}
        depths |= zip(drafts.keys, drafts.depths, strict=True) if drafts else ()
        noise, count = self._prepare_sampling(round_, depths, samplers, arrays)

        largest = max(sizes)
        mask_size = MaskSize.holding(largest, max(max(lengths) + largest, prepared.most_slots if prepared else 0))
        aux = self._aux and (*self._aux.indices, self._aux.last_index)
        key = (aux, noise is not None and noise.shape, count, prepared and prepared.frozen)
        function = DeviceRound(self.fixed_pass, self.pools, mask_size, drafts, noise, count)
        results, kept = graphs.run(key, mask_size, function, arrays, work.meanwhile)
        self.layer_passes += self.layer_count
        self.recording_seconds = graphs.recording_seconds
        return self._scored(round_, {**trees, **(drafts.finish(results) if drafts else {})}, samplers, results, kept)

    def _prepare_sampling(
        self, round_: PaddedRound, depths: Mapping[int, int], samplers: Mapping[int, Sampler], arrays: Arrays
    ) -> tuple[Tensor | None, int]:
        """Adds its inputs to `arrays`. Returns the noise, and how many tokens have to be sorted."""
        warps = {key: sampler.warp for key, sampler in samplers.items() if sampler.warp is not None}
        if not warps:
            return None, 0
        assert self._workspace.graphs is not None
        noise = self._workspace.graphs.buffer("noise", (round_.width, self.logit_count), torch.float32)
        for key in warps:  # a tree has more nodes than depth, so its own rows are enough
            samplers[key].draw_noise(noise[round_.slices[key]][: depths[key] + 1])
        count = sorted_tokens(list(warps.values()), self.logit_count)
        arrays["warps"] = warp_table([warps.get(key, Warp()) for key in round_.keys], count)[round_.rows]
        arrays["samples"] = round_.per_token([key in warps for key in round_.keys])
        return noise, count

    def _scored(
        self,
        round_: PaddedRound,
        trees: Mapping[int, Tree],
        samplers: Mapping[int, Sampler],
        results: Arrays,
        kept: Tensors,
    ) -> dict[int, ScoredTree]:
        tokens, top_k, probs = results["tokens"].tolist(), results["top-k"].copy(), results["probabilities"].copy()
        aux_states = kept["auxiliary states"].clone() if "auxiliary states" in kept else None  # a drafter keeps these
        scored, rejected = {}, results["paths"].tolist()
        for key, place in round_.slices.items():
            is_sampled = key in samplers and samplers[key].warp is not None
            self._walked[key] = [node for node, is_rejected in enumerate(rejected[place]) if not is_rejected]
            scored[key] = ScoredTree(
                key,
                trees[key],
                kept["logits"][place],
                [-1] * len(trees[key]) if is_sampled else tokens[place],
                LazyTopK(top_k[place], probs[place]),
                kept["last states"][place] if "last states" in kept else None,
                None if aux_states is None else aux_states[place],
                tokens[place] if key in samplers else None,
            )
        return scored

    def _moved(self, key: int, path: Sequence[int]) -> int:
        """The host may have stopped sooner than the device, or gone on where that could not choose a token."""
        walked = self._walked.pop(key, [])[: len(path)]
        if walked != list(path[: len(walked)]):
            raise RuntimeError("The device accepted another path than the host: pass `graphs=False`, and report this.")
        return len(walked)

    @cached_property
    def _recorded_view(self) -> tuple[Any, int]:
        """It has no hooks, and is made only when a graph has to be recorded."""
        view = self.view_of(self.call.model)
        return view, fingerprint(view)

    def fixed_pass(
        self, tokens: Tensor, positions: Tensor, plans: Mapping[KVPool, PoolPass], rows: Tensor | None = None
    ) -> Tensors:
        """A pass whose inputs all lie on the device. With `rows`, only those tokens get logits."""
        (view, before), aux = self._recorded_view, None
        if self._aux is not None:
            aux = AuxStates(view)
            aux.indices, aux.last_index = self._aux.indices, self._aux.last_index
        inputs, attention = self.model_inputs(tokens, positions, plans, len(tokens) if rows is None else rows)
        with self._running(), attention.running():
            logits = (view if aux is None else aux.model)(**inputs).logits[0]
        if fingerprint(view) != before:
            raise NotRecorded("its modules store something in every pass, which a replay would not")
        found = {"logits": logits if rows is None or "logits_to_keep" in inputs else logits[rows]}
        if aux is not None:
            states = {"auxiliary states": aux.take(), "last states": aux.last}
            found |= {name: one[0] for name, one in states.items() if one is not None}
        return found


def _can_walk(tree: Tree) -> bool:
    """The host's rule judges drafts that it sampled itself. Of two equal siblings, the device would accept both."""
    return not tree.distributions and len(set(zip(tree.parents, tree.tokens, strict=True))) == len(tree)

"""The one speculation loop: propose trees, score them, verify them, and commit the accepted paths."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import Self

import torch

from ..core.draft_budget import DraftBudget
from ..core.protocols import AcceptedPath, DraftRequest, Proposer, RoundWork, ScoredTree, VerifyResult
from ..core.stats import Round
from ..core.tree import Tree
from ..hf.ranks import Ranks
from ..runner import Batch
from ..runner.flat_batch import PREFILL_TOKENS, take_chunks
from .preview import Preview
from .scheduler import Limits, Scheduler, Timing
from .sequence import Sequence

Group = tuple[Sequence, ...]  # the sequences that share a sampler, and so advance in step; usually just one


class Engine:
    """Sequences are added and aborted between steps. One thread at a time may use an engine.

    An error in a sequence's processors, criteria, streamer or draft state ends only it, and is kept as its `error`.
    An error in a pass of the model or of a drafter's network belongs to no one sequence, so `step` raises it.
    """

    def __init__(
        self, batch: Batch, proposer: Proposer, scheduler: Scheduler, prefill_tokens: int = PREFILL_TOKENS
    ) -> None:
        self.batch, self._proposer, self._scheduler = batch, proposer, scheduler
        self._prefill_tokens, self._ranks = prefill_tokens, Ranks.of(batch.model)
        self._groups: list[Group] = []  # oldest first
        self._drafted_for: set[int] = set()  # the keys that the proposer knows

    @property
    def is_idle(self) -> bool:
        return not self._groups

    def add(self, *group: Sequence) -> None:
        """Add a sequence, or all the sequences that share one sampler, in the order of its rows."""
        sampler = group[0].sampler
        if len(group) != len(sampler.written) or any(one.sampler is not sampler or one.key >= 0 for one in group):
            raise ValueError("Add each sequence once, together with exactly those that share its sampler.")
        for sequence in group:
            sequence.key = self.batch.add(sequence.prompt, len(sequence.prompt) + sampler.max_length - sampler.length)
            sequence.root = sequence.prompt[-1] if sequence.prompt else -1
            if sequence.prefixes is not None:
                sequence.cached_tokens = self.batch.restore(sequence.key, sequence.prefixes)
        self._groups.append(group)

    def abort(self, *sequences: Sequence) -> None:
        """End these sequences, and any in step with them. They keep the tokens that they have."""
        self._remove([group for group in self._groups if any(sequence in group for sequence in sequences)])

    @torch.no_grad()
    def step(self) -> Round:
        """One pass of the model. Returns what each sequence gained, by its key."""
        if self.is_idle:
            return Round({}, {}, {})
        chunks, ready = self._next_chunks()
        start, groups = perf_counter(), self._in_turn(ready)
        budgets = self._budgets(groups)
        if budgets:
            self._proposer.catch_up()
        caught_up = perf_counter()
        trees = self._ranks.agree(self._propose(groups, budgets))
        groups, waits = [group for group in ready if group[0].key in trees], self._proposer.submit(trees)
        proposed = perf_counter()

        self.batch.batch_invariant = any(group[0].sampler.do_sample for group in groups)
        work = self._round_work(groups, has_drafts=bool(budgets))
        scored = self.batch.score(trees, chunks, work)
        scoring = perf_counter() - proposed - self.batch.recording_seconds
        timing = Timing(caught_up - start, proposed - caught_up, scoring, drafts_in_pass=work.drafts is not None)
        paths = {key: path for group in groups for key, path in self._verify(group, scored).items()}
        self.batch.commit({key: paths[key].nodes if key in paths else [] for key in scored})

        if budgets is not None:
            self._scheduler.update([_group_result(group, scored, paths) for group in groups], timing)
        result = replace(self._record(groups, scored, paths), waits=waits)
        self._remove([group for group in groups if group[0].sampler.finished or group[0].error])
        return result

    def close(self) -> None:
        """Abort all sequences, and return the KV buffers to the model's runner."""
        self._remove(self._groups)
        self.batch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _next_chunks(self) -> tuple[dict[int, int], list[Group]]:
        """How many prompt tokens of each sequence this pass reads, and the groups that it gives logits to."""
        unread = {one.key: self.batch.unread(one.key) for group in self._groups for one in group}
        chunks = take_chunks(unread, self._prefill_tokens)
        ready = [group for group in self._groups if all(unread[one.key] == chunks.get(one.key, 0) for one in group)]
        return chunks, ready

    def _in_turn(self, groups: list[Group]) -> list[Group]:
        """A padded pass must hold every row, and one that reads prompts has room for all."""
        if self.batch.is_padded or not all(group[0].tokens for group in self._groups):
            return groups
        keys = set(self._proposer.in_turn([group[0].key for group in groups]))
        return [group for group in groups if group[0].key in keys]

    def _budgets(self, groups: list[Group]) -> dict[int, DraftBudget] | None:
        """None in a pass that reads prompts. In so large a pass, a draft would cost as much as a real token."""
        if not groups or not all(group[0].tokens for group in self._groups):
            return None
        branches = self._proposer.branches and self.batch.branches
        budgets = self._scheduler.budgets([self._limits(group) for group in groups], branches)
        return {
            sequence.key: budget
            for group, budget in zip(groups, budgets, strict=True)
            if budget is not None
            for sequence in group
        }

    def _limits(self, group: Group) -> Limits:
        keys, remaining = [one.key for one in group], group[0].sampler.max_length - group[0].sampler.length
        # No token is scored that plain decoding could not reach, since the model may have no position for it.
        depth = min(remaining - 1, *(one.max_depth for one in group))
        context, nodes = sum(map(self.batch.length, keys)), min(map(self.batch.max_nodes, keys))
        is_sure = depth > 0 and all(map(self._proposer.is_sure, keys))
        return Limits(len(group), context, nodes, depth, remaining, group[0].sampler.end_tokens, is_sure)

    def _propose(self, groups: list[Group], budgets: Mapping[int, DraftBudget] | None) -> dict[int, Tree]:
        if not budgets:
            return {one.key: Tree.root(one.root) for group in groups for one in group}
        drafts = self._proposer.propose({key: budgets[key] for key in budgets if key in self._drafted_for})
        trees = [
            [self._tree(one, group, drafts.get(one.key), budgets.get(one.key)) for one in group] for group in groups
        ]
        return {
            one.key: tree if tree.distributions else tree.first(size)
            for group, own, size in zip(groups, trees, self._scheduler.cut(trees), strict=True)
            for one, tree in zip(group, own, strict=True)
        }

    def _tree(self, one: Sequence, group: Group, draft: Tree | Exception | None, budget: DraftBudget | None) -> Tree:
        if isinstance(draft, Tree):
            return draft.within(self.batch.vocabulary_size)  # a prompt can hold tokens that cannot be embedded
        if isinstance(draft, Exception):
            _fail(group, draft)
        elif budget is not None and one.finished and one.sampler.padding is not None:
            # Its next tokens are padding. Offering them lets the sequences in step with it accept their drafts.
            padding = Tree.chain([one.root, *[one.sampler.padding] * budget.chain_length])
            return padding.within(self.batch.vocabulary_size)
        return Tree.root(one.root)

    def _round_work(self, groups: list[Group], has_drafts: bool) -> RoundWork:
        samplers = {group[0].key: group[0].sampler for group in groups if self._runs_on_device(group[0])}
        return RoundWork(samplers, self._proposer.device_drafts if has_drafts else None, self._proposer.learn_deferred)

    def _runs_on_device(self, sequence: Sequence) -> bool:
        return self.batch.replays and sequence.verifier.runs_on_device and sequence.sampler.runs_on(self.batch.device)

    def _verify(self, group: Group, scored: Mapping[int, ScoredTree]) -> dict[int, AcceptedPath]:
        if group[0].error is None:
            with _ending_on_error(group):
                paths = group[0].verifier.verify([scored[one.key] for one in group], group[0].sampler)
                group[0].sampler.end_round()
                return {one.key: path for one, path in zip(group, paths, strict=True)}
        return {}

    def _record(
        self, groups: list[Group], scored: Mapping[int, ScoredTree], paths: Mapping[int, AcceptedPath]
    ) -> Round:
        """Give each sequence its new tokens, and tell the proposer."""
        result = Round({}, {}, {})
        for group in groups:
            for member, one in enumerate(group if group[0].key in paths else ()):
                path, count = paths[one.key], one.sampler.written[member] - len(one.tokens)
                if count:  # the rest of the path is padding
                    result.trees[one.key] = scored[one.key].tree.without_distributions()
                    result.paths[one.key], result.tokens[one.key] = path.nodes[:count], path.tokens[:count]
                    with _ending_on_error(group):
                        self._observe(one, scored[one.key], path)
                one.tokens += path.tokens[:count]
                if len(one.tokens) == count:  # others may be waiting for this prompt
                    self._store(one)
                one.root, one.finished = path.tokens[-1], one.sampler.is_padding(member)
                if one.finished:
                    self._stop_drafting(one)
        return result

    def _observe(self, sequence: Sequence, scored: ScoredTree, path: AcceptedPath) -> None:
        if not self._scheduler.ever_drafts:
            return
        if not sequence.tokens:  # not sooner, so that the first token does not wait for the drafter
            sampling, sampler = sequence.verifier.draft_sampling, sequence.sampler
            warp = sampler.warp if self._runs_on_device(sequence) else None
            request = DraftRequest(
                sequence.prompt,
                sequence.encoder_inputs,
                sampling,
                sampler.generator,
                Preview.of(sampler),
                warp,
                sequence.prediction,
                sequence.constraints,
                sequence.user,
                sequence.prefixes is not None or self.batch.call.cache_escapes,
            )
            self._proposer.add(sequence.key, request)
            self._drafted_for.add(sequence.key)
        result = VerifyResult(scored.tree, *path, scored.top_k, scored.aux_states_along(path.nodes))
        self._proposer.observe(sequence.key, result)

    def _store(self, sequence: Sequence) -> None:
        if sequence.prefixes is not None and sequence.error is None:
            self.batch.store(sequence.key, sequence.prompt + sequence.tokens, sequence.prefixes)

    def _stop_drafting(self, sequence: Sequence) -> None:
        if sequence.key in self._drafted_for:
            self._drafted_for.remove(sequence.key)
            self._proposer.remove(sequence.key)

    def _remove(self, groups: list[Group]) -> None:
        if not groups:
            return
        self._groups = [group for group in self._groups if group not in groups]
        sequences = [sequence for group in groups for sequence in group]
        for sequence in sequences:
            sequence.finished = True
            self._store(sequence)
            self._stop_drafting(sequence)
        self.batch.remove({sequence.key for sequence in sequences})


def _group_result(group: Group, scored: Mapping[int, ScoredTree], paths: Mapping[int, AcceptedPath]) -> tuple[int, int]:
    """The size of its largest tree, and the drafts that each of its sequences accepted."""
    path = paths.get(group[0].key)
    return max(len(scored[one.key].tree) for one in group), 0 if path is None else len(path.nodes) - 1


def _fail(group: Group, error: Exception) -> None:
    for sequence in group:
        sequence.error = sequence.error or error


@contextmanager
def _ending_on_error(group: Group) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _fail(group, error)

"""The one speculation loop: propose trees, score them, verify, keep the accepted paths."""

from collections.abc import Sequence
from dataclasses import replace
from time import perf_counter
from typing import Any

from ..core.stats import Round, Speculation
from ..core.tree import DraftBudget, Tree
from ..drafters.base import DraftRequest, DraftState, Proposer, Turn, VerifyResult
from ..hf.generate_call import Call, build_output
from ..runner.batch import Batch, Scores
from ..verifiers import AcceptedPath, Scored, Verifier
from .sampler import Sampler, form_cohorts, join_sequences
from .scheduler import Budget


class Loop:
    """Runs one `generate` call."""

    def __init__(
        self, call: Call, session: Batch, drafter: Proposer, budget: Budget, verifier: Verifier, stats: Speculation
    ) -> None:
        self.call, self.session, self.drafter = call, session, drafter
        self.budget, self.verifier, self.stats = budget, verifier, stats
        self.cohorts: list[Sampler] = []
        self.active: list[Sampler] = []
        self.states: dict[int, DraftState] = {}  # of the rows that are still drafted for
        self.roots: dict[int, int] = {}
        self.hidden_states: list[Any] = []

    def run(self) -> Any:
        sequences = None
        try:
            self._first_round()
            while self.active:
                self._round()
            sequences = join_sequences(self.cohorts, self.call.padding_token)
        finally:
            cache = self.session.close(sequences if self.call.cache_escapes else None)
        self.stats.layer_passes = self.session.layer_passes
        if self.call.streamer is not None:
            self.call.streamer.end()
        whole = self.cohorts[0]  # scores and logits are only collected when there is just one
        return build_output(self.call, sequences, whole.scores, whole.logits, self.hidden_states, cache)

    def _first_round(self) -> None:
        scores = self.session.prefill()
        self.cohorts = form_cohorts(self.call, self.session.rows_can_part and not self.session.watch.saw_change)
        self.active = list(self.cohorts)
        prompts = self.call.prompts()
        trees = {row: Tree.root(prompt[-1] if prompt else -1) for row, prompt in enumerate(prompts)}
        if self.call.returns("hidden_states"):
            self.hidden_states.append(scores.hidden_states)
        verdicts = self._verify(trees, scores)
        if self.budget.nodes > 1:
            for row, prompt in enumerate(prompts):
                request = DraftRequest(prompt, self.call.encoder_inputs(row), self.session.beside)
                self.states[row] = self.drafter.begin(request)
        self._observe(trees, verdicts, scores, after_prompt=True)
        self._retire()

    def _round(self) -> None:
        rows = [row for cohort in self.active for row in cohort.rows]
        branches = self.drafter.branches and self.session.branches
        start = perf_counter()
        allowance = self.budget.allow(len(rows), self.session.context, self._room(), self._depth(self.active), branches)
        if allowance is not None:
            self.drafter.catch_up(list(self.states.values()))
        caught_up = perf_counter()

        roots = {row: Tree.root(self.roots[row]) for row in rows}
        trees = roots if allowance is None else self._propose(allowance)
        proposed = perf_counter()

        scores = self.session.score(list(trees.values()))
        if self.session.watch.saw_change and allowance is not None:  # a hook has just begun to interfere
            self.session.keep([[] for _ in rows])
            trees, scores = roots, self.session.score(list(roots.values()))
        _ = scores.glances  # the pass is not over until they are here
        scored = perf_counter()
        verdicts = self._verify(trees, scores)
        if self.call.returns("hidden_states"):
            self.hidden_states += scores.hidden_states_along([verdict.path for verdict in verdicts.values()])
        self._observe(trees, verdicts, scores)
        self._retire()

        gained = sum(len(verdict.path) - 1 for verdict in verdicts.values()) / len(rows)
        width = max(len(tree) for tree in trees.values())
        self.budget.settle(width, gained, caught_up - start, proposed - caught_up, scored - proposed)

    def _propose(self, allowance: DraftBudget) -> dict[int, Tree]:
        allowances = {}
        for cohort in self.active:
            own = replace(allowance, depth=self._depth([cohort]), end_tokens=self.call.end_tokens)
            allowances.update(dict.fromkeys(cohort.rows, own))
        roots = {row: self.roots[row] for row in allowances}
        drafts = self.drafter.propose(Turn(self.session, roots, self.states, allowances))
        trees = {}
        for row, own in allowances.items():
            tree = drafts[row] if row in drafts else self._padding(row, own.chain_length)
            trees[row] = tree.within(self.session.vocabulary_size)  # prompts can hold tokens that cannot be embedded
        width = self.budget.width([[trees[row] for row in cohort.rows] for cohort in self.active])
        return {row: tree if tree.distributions else tree.first(width) for row, tree in trees.items()}

    def _room(self) -> int:
        """Some hooks act only on passes of one token, so with hooks the first pass after the prompt is one."""
        watch = self.session.watch
        return 1 if watch.saw_change or (watch.has_inner_hooks and self.stats.passes == 1) else self.session.room

    def _depth(self, cohorts: Sequence[Sampler]) -> int:
        """No token is scored that plain decoding could not reach: it may have no position."""
        shortest = min(cohort.length for cohort in cohorts)
        return min(self.call.max_length - shortest - 1, self.call.max_depth)

    def _padding(self, row: int, length: int) -> Tree:
        """A row that has ended must not hold back the rows that are in step with it."""
        padding: Any = self.call.padding_token
        return Tree.chain([self.roots[row], *[padding] * length])

    def _verify(self, trees: dict[int, Tree], scores: Scores) -> dict[int, AcceptedPath]:
        verdicts: dict[int, AcceptedPath] = {}
        counted: dict[int, AcceptedPath] = {}
        states = self.session.last_states(scores.logits.shape[1])
        for cohort in self.active:
            rows, before = slice(len(verdicts), len(verdicts) + len(cohort.rows)), cohort.written.copy()
            own_trees, own_states = [trees[row] for row in cohort.rows], None if states is None else states[rows]
            best = [glance.best for glance in scores.glances[rows]]
            found = self.verifier.verify(Scored(own_trees, scores.logits[rows], own_states, best), cohort)
            for row, verdict, was, now in zip(cohort.rows, found, before, cohort.written, strict=True):
                verdicts[row] = verdict
                self.roots[row] = verdict.tokens[-1]
                if now > was:
                    counted[row] = AcceptedPath(verdict.path[: now - was], verdict.tokens[: now - was])
        self.session.keep([verdict.path for verdict in verdicts.values()])
        self.stats.record(
            Round(
                {row: trees[row].without_distributions() for row in counted},
                {row: verdict.path for row, verdict in counted.items()},
                {row: verdict.tokens for row, verdict in counted.items()},
            )
        )
        return verdicts

    def _observe(
        self, trees: dict[int, Tree], verdicts: dict[int, AcceptedPath], scores: Scores, after_prompt: bool = False
    ) -> None:
        paths = [verdict.path for verdict in verdicts.values()]
        tapped = self.session.features_along(paths, None if after_prompt else scores.logits.shape[1])
        for slot, (row, tree) in enumerate(trees.items()):
            if row in self.states:
                logits, predictions = scores.logits[slot, : len(tree)], scores.glances[slot].predictions[: len(tree)]
                self.states[row].observe(VerifyResult(tree, *verdicts[row], logits, tapped[slot], predictions))

    def _retire(self) -> None:
        for cohort in self.active:
            for member, row in enumerate(cohort.rows):
                if cohort.finished or cohort.pads(member):
                    self.states.pop(row, None)
        remaining = [cohort for cohort in self.active if not cohort.finished]
        if remaining and len(remaining) < len(self.active):
            self.session.select([row for cohort in remaining for row in cohort.rows])
        self.active = remaining

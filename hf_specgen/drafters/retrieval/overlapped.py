"""Retrieval beside a GPU, which is idle for as long as the host drafts.

So the tables learn from a round only during the next round's replay, and only a tree's root mixes all sources.
The other nodes take their children from the two best ones.
"""

from collections.abc import Iterator, Mapping
from heapq import heappop, heappush

from ...core.draft_budget import DraftBudget
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import NO_TOKENS, TopK
from ...core.tree import Tree
from ..proposer import Proposer
from .memory import RetrievalMemory
from .state import MATCH_NAMES, PREDICTION_NAMES, RetrievalState, prior_for
from .tables import NGram

# Few children of a tree's later nodes would be likely enough, so none are looked up, except along a confident run.
LEAST_EXPANDED, EXPANDED_SHARE, CONFIDENT = 16, 0.3, 0.3
Children = Iterator[tuple[int, float]]
_NO_CHILDREN: Children = iter(())


class OverlappedState(RetrievalState):
    most_rivals = 4

    def __init__(self, request: DraftRequest, memory: RetrievalMemory) -> None:
        super().__init__(request, memory)
        self._deferred: tuple[VerifyResult, NGram, bool] | None = None
        self._weights: dict[tuple[int, int], tuple[float, float]] = {}  # of predictions and of matches, by bucket
        self._newest: dict[int, int] = {}  # by token: its likeliest node in the round that is not learned yet

    def learn(self, result: VerifyResult) -> None:
        self.learn_deferred()
        is_brief = len(result.tree) == 1 and self._lacks_long_match()
        self._deferred = result, self.tail, is_brief
        self._newest = dict(zip(reversed(result.tree.tokens), reversed(range(len(result.tree))), strict=True))
        self._newest.update((result.tree.tokens[node], node) for node in result.path)
        self._hints |= {} if is_brief else self._hints_from(result)

    def learn_deferred(self) -> None:
        if (deferred := self._deferred) is not None:
            self._deferred, self._newest = None, {}
            self._fill_tables(*deferred)
            self._hints = {tail: self._hints[tail]} if (tail := self.tail) in self._hints else {}
            self._weights = {bucket: self._weigh(*bucket) for bucket in self._weights}

    def close(self) -> None:
        self.learn_deferred()

    def tree(self, budget: DraftBudget) -> Tree:
        """The search of `BestFirst` with a frontier of one node, written out for speed."""
        self.min_prob = budget.min_probs[0]
        tree, contexts = Tree.root(self.tokens[-1]), {0: self.tail}
        tokens, parents, depths, chances = tree.tokens, tree.parents, tree.depths, tree.chances
        most_depth, end_tokens, branches = budget.depth, budget.end_tokens, budget.branches
        waiting: list[tuple[float, int, int, Children]] = []  # the best child that each node has left
        guide, start = budget.guide, len(contexts[0])
        guided = {} if guide is None else {0: guide}  # to save time, it is asked only along paths that it covers
        children, node = iter(self.candidates(()) if guide is None else guide.merged((), self.candidates(()))), 0
        expanded = max(LEAST_EXPANDED, EXPANDED_SHARE * budget.max_nodes)
        for least in budget.min_probs:
            for token, probability in children:
                heappush(waiting, (-chances[node] * probability, node, token, children))
                break
            if not waiting or -waiting[0][0] <= least:
                break
            key, parent, token, siblings = heappop(waiting)
            for sibling, probability in siblings if branches else ():
                heappush(waiting, (-chances[parent] * probability, parent, sibling, siblings))
                break
            node, depth = node + 1, depths[parent] + 1
            tokens.append(token)
            parents.append(parent)
            depths.append(depth)
            chances.append(-key)
            if (
                depth < most_depth
                and token not in end_tokens
                and (node < expanded or -key > CONFIDENT * chances[parent])
            ):
                contexts[node] = (*contexts[parent], token)
                children = self._quickly_after(contexts[node])
                if (guide := guided.get(parent)) is not None and guide.covers(path := contexts[node][start:]):
                    guided[node], children = guide, iter(guide.sure(path) or guide.merged(path, children))
            else:
                children = _NO_CHILDREN
        return tree

    def _quickly_after(self, context: NGram) -> Children:
        """The longest prediction, with the first token of the longest match merged in."""
        memory = self._memory
        predicted, continued = self._predictions(context), memory.continuations.matches(context)
        bucket = len(predicted), len(continued)
        if bucket not in self._weights:
            self._weights[bucket] = self._weigh(*bucket)
        weight, match_weight = self._weights[bucket]
        tokens, probabilities = predicted[-1] if predicted else self._fallback(context)
        match, chance = (continued[-1][0][0], match_weight * continued[-1][1][0]) if continued else (-1, 0.0)
        if match in tokens:
            chance += weight * probabilities[tokens.index(match)]
        for token, probability in zip(tokens, probabilities):  # noqa: B905, as the argument takes time
            if chance >= weight * probability and chance:
                yield match, min(chance, 1.0)
                chance = 0.0
            if token != match:
                yield token, weight * probability
        if chance:
            yield match, min(chance, 1.0)

    def _predictions(self, context: NGram) -> list[TopK]:
        """The last pass is not in the tables yet. Unless they have a longer match, it is read where it lies."""
        found = self._memory.predictions.matches(context)
        if len(found) < 2 and self._deferred and (node := self._newest.get(context[-1])) is not None:
            return [self._deferred[0].top_k[node]]
        return found

    def _fallback(self, context: NGram) -> TopK:
        length, warmed = self._memory.warmed.longest_match(context)
        return warmed if length else self._memory.frequent.prediction

    def _weigh(self, predictions: int, matches: int) -> tuple[float, float]:
        """The longest of each kind stands in for the shorter ones too, so it gets their weights."""
        names = [*PREDICTION_NAMES[:predictions], *MATCH_NAMES[:matches], "frequent"]
        weighed = self._memory.weights.weigh(
            (predictions, matches), dict.fromkeys(names, NO_TOKENS), prior_for(predictions, matches)
        )
        weights = [weight for weight, _ in weighed]
        return min(sum(weights[:predictions]) or weights[-1], 1.0), sum(weights[predictions:-1])


class OverlappedProposer(Proposer):
    states: dict[int, OverlappedState]

    def add(self, key: int, request: DraftRequest) -> None:
        self.states[key] = OverlappedState(request, self.drafter.for_user(request.user).memory)

    def propose(self, budgets: Mapping[int, DraftBudget]) -> dict[int, Tree | Exception]:
        return {key: self.states[key].tree(budget) for key, budget in budgets.items()}

    def learn_deferred(self) -> None:
        for state in self.states.values():
            state.learn_deferred()

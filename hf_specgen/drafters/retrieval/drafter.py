"""The default drafter: it needs no training, no download and no model of its own."""

from typing import Any

from ...checkpoints import Contents
from ...core.top_k import TOP, TopK
from ...core.tree import Children, DraftBudget, Tree, grow_tree
from ..base import Drafter, DraftRequest, DraftState, Settings, VerifyResult
from .memory import LONGEST, PREDICTION_LENGTHS, RetrievalMemory
from .tables import NGram, as_top_k, blend
from .weights import Bucket, Sources

MOST_CHILDREN = 16
DEFAULT_CAPACITY = 100_000
_PREDICTION_KINDS = [f"predicted after {length}" for length in PREDICTION_LENGTHS]


class RetrievalDrafter(Drafter[RetrievalMemory]):
    """Drafts from the target's recycled predictions and from earlier text. Lossless.

    It joins Token Recycling (arXiv 2408.08696) with suffix matching, as RACER and ECHO (arXiv
    2609.17241) do, and guesses from the last pass's runners-up, as LogitSpec does. Unlike them it has
    no fixed tree shape: all evidence is mixed by learned acceptance rates and grown best-first.
    """

    def __init__(
        self, model: Any, settings: Settings, saved: Contents | None = None, capacity: int = DEFAULT_CAPACITY
    ) -> None:
        if type(capacity) is not int or capacity < 2:
            raise ValueError(f"`capacity` must be a whole number of table entries, at least 2, not {capacity!r}.")
        self._loaded = RetrievalMemory(capacity)
        self._training = saved.training if saved else None
        if saved is not None:
            self._loaded.load(saved.tensors)
        super().__init__(model, settings)

    def loaded_memory(self) -> RetrievalMemory:
        return self._loaded.fork()

    def contents(self) -> Contents:
        return Contents("retrieval", self.memory.tensors(), training=self._training)

    def begin(self, request: DraftRequest) -> "RetrievalState":
        return RetrievalState(request, self.memory)


class RetrievalState(DraftState):
    def __init__(self, request: DraftRequest, memory: RetrievalMemory) -> None:
        super().__init__(request)
        self._memory = memory
        self._hints: Sources = {}  # about the token after the root, from the last pass
        source = (request.encoder_inputs or {}).get("inputs")
        if source is not None and not source.is_floating_point():  # summaries copy from the encoder's text
            self._read(source[0].tolist(), start=1)
        self._read(self.tokens, start=1)

    @property
    def tail(self) -> NGram:
        return tuple(self.tokens[-LONGEST:])

    def propose(self, allowance: DraftBudget) -> Tree:
        return self._grow(self.tail, allowance)

    def _grow(self, before: NGram, allowance: DraftBudget) -> Tree:
        """A tree rooted at the last of `before`, which starts with `tail`."""
        contexts = {0: before}

        def expand(tree: Tree, nodes: list[int]) -> list[Children]:
            (node,) = nodes
            if node:
                contexts[node] = (*contexts[tree.parents[node]], tree.tokens[node])
            return [self.children(contexts[node])]

        return grow_tree(before[-1], expand, allowance)

    def children(self, context: NGram) -> list[tuple[int, float]]:
        return blend(self._memory.trust.weigh(*self._gather(context)), MOST_CHILDREN)

    def learn(self, outcome: VerifyResult) -> None:
        self._learn(outcome, outcome.tree.texts_after(self.tail), outcome.predictions)

    def _learn(self, outcome: VerifyResult, contexts: list[NGram], predictions: list[TopK]) -> None:
        tree, memory = outcome.tree, self._memory
        for node, token in zip(outcome.path, outcome.tokens, strict=True):  # before the tables know the answer
            memory.trust.learn(*self._gather(contexts[node]), token)

        for context, prediction in zip(contexts, predictions, strict=False):
            memory.predictions.add(context, prediction)  # rejected nodes too: their predictions came free
        self._read([*contexts[0], *outcome.tokens], start=len(contexts[0]))

        last, newest = outcome.path[-1], outcome.tokens[-1]
        runners_up = [pair for pair in zip(*predictions[last], strict=True) if pair[0] != newest]
        self._hints = {"runner-up": as_top_k(runners_up)}
        # What follows a rejected token often follows the token that took its place, too.
        if rejected := [row for row, parent in zip(predictions, tree.parents, strict=False) if parent == last]:
            self._hints["after a rival"] = as_top_k(blend([(1 / len(rejected), row) for row in rejected], TOP))

    def _read(self, text: list[int], start: int) -> None:
        for index in range(start, len(text)):
            self._memory.continuations.add(tuple(text[max(0, index - LONGEST) : index]), ((text[index],), (1.0,)))
        self._memory.frequent.add(text[start:])

    def _gather(self, context: NGram) -> tuple[Bucket, Sources, float]:
        """The situation at a node, the evidence for its next token, and how far to trust it at first."""
        memory = self._memory
        predicted, continued = memory.predictions.matches(context), memory.continuations.matches(context)
        evidence = dict(zip(_PREDICTION_KINDS, predicted, strict=False))
        evidence.update(zip(("longest match", "shorter match"), reversed(continued), strict=False))
        evidence["frequent"] = memory.frequent.prediction
        if len(context) == min(len(self.tokens), LONGEST):  # the root
            evidence.update(self._hints)
        length, warmed = memory.warmed.longest_match(context)
        if length:
            evidence[f"warmed after {length}"] = warmed
        longest = max(len(continued), len(predicted), length)
        prior = min(0.65 + 0.1 * longest + 0.04 * len(predicted), 1.0)
        return (len(predicted), len(continued)), evidence, prior

"""The default drafter: it needs no training, no download and no model of its own."""

from typing import Any

from ...checkpoints import Contents
from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import TOP
from ...core.tree import TokenPath
from ..base import Drafter, DraftState, Settings
from .memory import LONGEST, PREDICTION_LENGTHS, RetrievalMemory
from .tables import NGram, as_top_k, blend
from .weights import Bucket, Sources

MOST_CHILDREN = 16
NEARLY_CERTAIN, LONG_MATCH = 0.6, 3  # a draft is seldom that likely without a match of so many tokens
DEFAULT_CAPACITY = 100_000
_PREDICTION_NAMES = [f"predicted after {length}" for length in PREDICTION_LENGTHS]


class RetrievalDrafter(Drafter[RetrievalMemory]):
    """Drafts from the target's recycled predictions and from earlier text. Lossless.

    It joins Token Recycling (arXiv 2408.08696) with suffix matching, as RACER and ECHO (arXiv 2609.17241) do.
    Like LogitSpec, it also guesses that a token which narrowly lost in the last pass will come next. Unlike them it has
    no fixed tree shape: all sources are mixed by learned weights, and the tree is grown best-first.
    """

    memory_kind = RetrievalMemory

    def __init__(
        self, model: Any, settings: Settings, saved: Contents | None = None, capacity: int = DEFAULT_CAPACITY
    ) -> None:
        if type(capacity) is not int or capacity < 2:
            raise ValueError(f"`capacity` must be a whole number of table entries, at least 2, not {capacity!r}.")
        self._loaded = self.memory_kind(capacity)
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

    def candidates(self, path: TokenPath) -> list[tuple[int, float]]:
        return [] if not path and self._lacks_long_match() else self._after((*self.tokens[-LONGEST:], *path))

    def _lacks_long_match(self) -> bool:
        """In a large batch only nearly certain drafts are scored, and looking for others would be a loss."""
        return self.min_prob > NEARLY_CERTAIN and len(self._memory.continuations.matches(self.tail)) < LONG_MATCH

    def _after(self, context: NGram) -> list[tuple[int, float]]:
        """`context` starts with `tail`."""
        return blend(self._memory.weights.weigh(*self._sources(context)), MOST_CHILDREN)

    def learn(self, result: VerifyResult) -> None:
        tree, memory, predictions = result.tree, self._memory, result.top_k
        contexts = tree.texts_after(self.tail)
        if len(tree) == 1 and self._lacks_long_match():  # keep only the text, in which a long match may be found later
            self._read([*contexts[0], *result.tokens], start=len(contexts[0]))
            self._hints = {}
            return
        for node, token in zip(result.path, result.tokens, strict=True):  # first, while the tables lack the answer
            memory.weights.learn(*self._sources(contexts[node]), token)

        for context, prediction in zip(contexts, predictions, strict=False):
            memory.predictions.add(context, prediction)  # the pass computed those of rejected nodes too
        self._read([*contexts[0], *result.tokens], start=len(contexts[0]))

        last, newest = result.path[-1], result.tokens[-1]
        runners_up = [pair for pair in zip(*predictions[last], strict=True) if pair[0] != newest]
        self._hints = {"runner-up": as_top_k(runners_up)}
        # What follows a rejected token often follows the token that took its place, too.
        if rejected := [row for row, parent in zip(predictions, tree.parents, strict=False) if parent == last]:
            self._hints["after a rival"] = as_top_k(blend([(1 / len(rejected), row) for row in rejected], TOP))

    def _read(self, text: list[int], start: int) -> None:
        for index in range(start, len(text)):
            self._memory.continuations.add(tuple(text[max(0, index - LONGEST) : index]), ((text[index],), (1.0,)))
        self._memory.frequent.add(text[start:])

    def _sources(self, context: NGram) -> tuple[Bucket, Sources, float]:
        """A node's bucket, its sources of candidates, and the prior probability that one of them is right."""
        memory = self._memory
        predicted, continued = memory.predictions.matches(context), memory.continuations.matches(context)
        sources = dict(zip(_PREDICTION_NAMES, predicted, strict=False))
        sources.update(zip(("longest match", "shorter match"), reversed(continued), strict=False))
        sources["frequent"] = memory.frequent.prediction
        if len(context) == min(len(self.tokens), LONGEST):  # the root
            sources.update(self._hints)
        length, warmed = memory.warmed.longest_match(context)
        if length:
            sources[f"warmed after {length}"] = warmed
        longest = max(len(continued), len(predicted), length)
        prior = min(0.65 + 0.1 * longest + 0.04 * len(predicted), 1.0)
        return (len(predicted), len(continued)), sources, prior

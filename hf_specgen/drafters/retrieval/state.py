"""One sequence's candidates from the tables, and what it adds to them."""

from ...core.protocols import DraftRequest, VerifyResult
from ...core.top_k import TOP, TopK
from ...core.tree import TokenPath
from ..base import DraftState
from .memory import LONGEST, PREDICTION_LENGTHS, RetrievalMemory
from .tables import NGram, as_top_k, blend
from .weights import Bucket, Sources

MOST_CHILDREN = 16
NEARLY_CERTAIN, LONG_MATCH = 0.6, 3  # a draft is seldom that likely without a match of so many tokens
DEEPEST = 24  # further nodes lie on a long copy, and learning from them would take longer than scoring them on a GPU
PREDICTION_NAMES = [f"predicted after {length}" for length in PREDICTION_LENGTHS]
MATCH_NAMES = ("longest match", "shorter match")


class RetrievalState(DraftState):
    most_rivals: int | None = None

    def __init__(self, request: DraftRequest, memory: RetrievalMemory) -> None:
        super().__init__(request)
        self._memory = memory
        self._hints: dict[NGram, Sources] = {}  # about the token after a root, from the pass before; by its context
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
        is_brief = len(result.tree) == 1 and self._lacks_long_match()
        self._fill_tables(result, self.tail, is_brief)
        self._hints = {} if is_brief else self._hints_from(result)

    def _fill_tables(self, result: VerifyResult, tail: NGram, only_text: bool) -> None:
        """`tail` ends with the tree's root. In the text alone, a long match may still be found later."""
        if not only_text:
            memory, tree = self._memory, result.tree
            contexts = tree.texts_after(tail)
            for node, token in zip(result.path[:DEEPEST], result.tokens, strict=False):  # while the tables lack it
                memory.weights.learn(*self._sources(contexts[node]), token)
            for node in range(min(len(tree), len(result.top_k))):  # the pass computed those of rejected nodes too
                if tree.depths[node] < DEEPEST:
                    memory.predictions.add(contexts[node], result.top_k[node])
        self._read([*tail, *result.tokens], start=len(tail))

    def _hints_from(self, result: VerifyResult) -> dict[NGram, Sources]:
        last, newest = result.path[-1], result.tokens[-1]
        hints = {"runner-up": as_top_k([pair for pair in zip(*result.top_k[last], strict=True) if pair[0] != newest])}
        # What follows a rejected token often follows the token that took its place, too.
        if rivals := result.tree.children(last)[: self.most_rivals]:
            hints["after a rival"] = as_top_k(blend([(1 / len(rivals), result.top_k[node]) for node in rivals], TOP))
        return {(*self.tail, *result.tokens)[-LONGEST:]: hints}

    def _read(self, text: list[int], start: int) -> None:
        for index in range(start, len(text)):
            self._memory.continuations.add(tuple(text[max(0, index - LONGEST) : index]), ((text[index],), (1.0,)))
        self._memory.frequent.add(text[start:])

    def _predictions(self, context: NGram) -> list[TopK]:
        return self._memory.predictions.matches(context)

    def _sources(self, context: NGram) -> tuple[Bucket, Sources, float]:
        """A node's bucket, its sources of candidates, and the prior probability that one of them is right."""
        memory = self._memory
        predicted, continued = self._predictions(context), memory.continuations.matches(context)
        sources = dict(zip(PREDICTION_NAMES, predicted, strict=False))
        sources.update(zip(MATCH_NAMES, reversed(continued), strict=False))
        sources["frequent"] = memory.frequent.prediction
        sources.update(self._hints.get(context, ()))
        length, warmed = memory.warmed.longest_match(context)
        if length:
            sources[f"warmed after {length}"] = warmed
        return (len(predicted), len(continued)), sources, prior_for(len(predicted), max(len(continued), length))


def prior_for(predictions: int, matches: int) -> float:
    return min(0.65 + 0.1 * max(predictions, matches) + 0.04 * predictions, 1.0)

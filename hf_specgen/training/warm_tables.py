"""`train retrieval`: stores the model's average prediction after each n-gram of one to four tokens."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..checkpoints import Contents
from ..core.top_k import TOP, TopK, top_k_of
from ..drafters.base import Settings
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.retrieval.memory import RetrievalMemory
from ..drafters.retrieval.tables import NGram, as_top_k, blend
from ..drafters.retrieval.warmed import WarmedTable
from .corpus import Corpus, Text
from .job import Job
from .recipe import CALIBRATION_BUDGET, Recipe, calibrate_and_save, read_texts
from .shards import Shard

LONGEST = 4
MOST_ENTRIES = 400_000
SMOOTHING = 2.0  # the prediction of a more general context gets the weight of this many observations
NEIGHBOURS = 12


class WarmTables(Recipe):
    def __init__(self, job: Job, corpus: Corpus) -> None:
        super().__init__(job, corpus)
        self._seen = read_texts(job, "training", corpus.training, self._read)
        self.tokens = len(self._seen["contexts"])

    def _read(self, text: Text) -> Shard:
        ids = torch.tensor([text.tokens], device=self.job.model.device)
        logits = self.job.model(input_ids=ids, use_cache=False).logits[0]
        return observations_in(text, logits[self.corpus.shared_prefix : -1])

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        contents = Contents("retrieval", warmed_memory(self._seen, self.job.model))
        drafter = RetrievalDrafter(self.job.model, Settings(budget=CALIBRATION_BUDGET), contents)
        calibrate_and_save(self, drafter, contents, training, overwrite)


def observations_in(text: Text, logits: Tensor) -> Shard:
    """The context and the top predictions at each position.

    `logits` are for the last positions of the text, not counting its final token.
    """
    tokens, probabilities = zip(*top_k_of(logits, TOP), strict=True)
    return {
        "contexts": torch.tensor([-1] * (LONGEST - 1) + text.tokens[:-1]).unfold(0, LONGEST, 1)[-len(logits) :],
        "tokens": torch.tensor(tokens),
        "probabilities": torch.tensor(probabilities),
    }


def warmed_memory(seen: Shard, model: Any) -> dict[str, Tensor]:
    memory = RetrievalMemory(capacity=2)
    memory.warmed = WarmedTable.of(average_predictions(seen, model.get_input_embeddings().weight))
    return memory.tensors()


def average_predictions(seen: Shard, embeddings: Tensor) -> dict[NGram, TopK]:
    """The average prediction after each n-gram, smoothed with a more general one.

    A single token is smoothed with tokens that have similar embeddings, and a longer n-gram with the n-gram that lacks
    its first token.
    """
    rows = zip(*(seen[name].tolist() for name in ("contexts", "tokens", "probabilities")), strict=True)
    observations: dict[NGram, list[TopK]] = {}
    for context, tokens, probabilities in rows:
        for length in range(1, LONGEST + 1):
            if context[-length] >= 0:
                observations.setdefault(tuple(context[-length:]), []).append((tokens, probabilities))

    unigrams = {context[0]: found for context, found in observations.items() if len(context) == 1}
    entries: dict[NGram, TopK] = {
        (token,): _average(unigrams.get(token, []), similar)
        for token, similar in enumerate(_neighbour_predictions(unigrams, embeddings))
    }
    for context in sorted(observations, key=lambda context: (-len(observations[context]), len(context))):
        found, shorter = observations[context], context[1:]
        # An n-gram that occurs as often as its shorter suffix would only duplicate that entry, so it is skipped.
        if (
            shorter in entries
            and len(entries) < MOST_ENTRIES
            and len(found) < len(observations[shorter]) + (len(shorter) == 1)
        ):
            entries[context] = _average(found, entries[shorter])
    return entries


def _average(found: list[TopK], backoff: TopK | None = None) -> TopK:
    parts = [(1.0, row) for row in found] + ([] if backoff is None else [(SMOOTHING, backoff)])
    total = sum(weight for weight, _ in parts)
    return as_top_k(blend([(weight / total, row) for weight, row in parts], TOP))


def _neighbour_predictions(unigrams: dict[int, list[TopK]], embeddings: Tensor) -> Iterator[TopK]:
    """For every token, the average prediction after the observed tokens with the nearest embeddings.

    This gives an entry to the many tokens that never occur in the training text.
    """
    averages, device = [_average(found) for found in unigrams.values()], embeddings.device
    confidence = torch.tensor([min(len(found), 4) for found in unigrams.values()], device=device).log() / 2
    known, centre = torch.tensor(list(unigrams), device=device), embeddings.mean(dim=0)
    directions = normalize((embeddings[known] - centre).float())
    for tokens in torch.arange(len(embeddings), device=device).split(1024):
        similarity = normalize((embeddings[tokens] - centre).float()) @ directions.T
        similarity, nearest = similarity.masked_fill(tokens[:, None] == known, -9).topk(min(NEIGHBOURS, len(known)))
        for weights, places in zip(
            (8 * similarity + confidence[nearest]).softmax(dim=-1).tolist(), nearest.tolist(), strict=True
        ):
            yield as_top_k(blend(zip(weights, (averages[place] for place in places), strict=True), TOP))

"""`train retrieval`: the model's average prediction after each run of one to four tokens."""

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
from .recipe import REHEARSAL_BUDGET, Recipe, read_texts, save_rehearsed
from .shards import Shard

LONGEST = 4
MOST_ENTRIES = 400_000
SMOOTHING = 2.0  # what is known of similar contexts counts as this many sightings
NEIGHBOURS = 12


class WarmTables(Recipe):
    def __init__(self, job: Job, corpus: Corpus) -> None:
        super().__init__(job, corpus)
        self._seen = read_texts(job, "training", corpus.training, self._read)
        self.tokens = len(self._seen["contexts"])

    def _read(self, text: Text) -> Shard:
        ids = torch.tensor([text.tokens], device=self.job.model.device)
        logits = self.job.model(input_ids=ids, use_cache=False).logits[0]
        return sightings_in(text, logits[self.corpus.opening : -1])

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        contents = Contents("retrieval", warmed_memory(self._seen, self.job.model))
        drafter = RetrievalDrafter(self.job.model, Settings(budget=REHEARSAL_BUDGET), contents)
        save_rehearsed(self, drafter, contents, training, overwrite)


def sightings_in(text: Text, logits: Tensor) -> Shard:
    """`logits` are for the last positions of the text that have a next token."""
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
    """Each entry leans on a vaguer one: a lone token's on similar tokens', and the others on a shorter context's."""
    rows = zip(*(seen[name].tolist() for name in ("contexts", "tokens", "probabilities")), strict=True)
    sightings: dict[NGram, list[TopK]] = {}
    for context, tokens, probabilities in rows:
        for length in range(1, LONGEST + 1):
            if context[-length] >= 0:
                sightings.setdefault(tuple(context[-length:]), []).append((tokens, probabilities))

    lone = {context[0]: found for context, found in sightings.items() if len(context) == 1}
    entries: dict[NGram, TopK] = {
        (token,): _average(lone.get(token, []), similar) for token, similar in enumerate(_of_similar(lone, embeddings))
    }
    for context in sorted(sightings, key=lambda context: (-len(sightings[context]), len(context))):
        found, shorter = sightings[context], context[1:]
        # Seen as often as the shorter context, it would only repeat that entry.
        if (
            shorter in entries
            and len(entries) < MOST_ENTRIES
            and len(found) < len(sightings[shorter]) + (len(shorter) == 1)
        ):
            entries[context] = _average(found, entries[shorter])
    return entries


def _average(found: list[TopK], vaguer: TopK | None = None) -> TopK:
    parts = [(1.0, row) for row in found] + ([] if vaguer is None else [(SMOOTHING, vaguer)])
    total = sum(weight for weight, _ in parts)
    return as_top_k(blend([(weight / total, row) for weight, row in parts], TOP))


def _of_similar(lone: dict[int, list[TopK]], embeddings: Tensor) -> Iterator[TopK]:
    """For every token, what followed the seen tokens nearest to it. Most of a vocabulary is never seen."""
    averages, device = [_average(found) for found in lone.values()], embeddings.device
    sureness = torch.tensor([min(len(found), 4) for found in lone.values()], device=device).log() / 2
    known, centre = torch.tensor(list(lone), device=device), embeddings.mean(dim=0)
    directions = normalize((embeddings[known] - centre).float())
    for tokens in torch.arange(len(embeddings), device=device).split(1024):
        likeness = normalize((embeddings[tokens] - centre).float()) @ directions.T
        likeness, nearest = likeness.masked_fill(tokens[:, None] == known, -9).topk(min(NEIGHBOURS, len(known)))
        for weights, places in zip(
            (8 * likeness + sureness[nearest]).softmax(dim=-1).tolist(), nearest.tolist(), strict=True
        ):
            yield as_top_k(blend(zip(weights, (averages[place] for place in places), strict=True), TOP))

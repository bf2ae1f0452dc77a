"""`train retrieval`: stores the model's average prediction after each n-gram of one to four tokens."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..checkpoints import Contents
from ..core.top_k import POOL, TOP, TopK, largest
from ..drafters.base import Settings
from ..drafters.retrieval import RetrievalDrafter
from ..drafters.retrieval.memory import RetrievalMemory
from ..drafters.retrieval.tables import NGram, as_top_k, blend
from ..drafters.retrieval.warmed import WarmedTable
from .calibration import CALIBRATION_BUDGET, calibrate_and_save
from .context_sums import ContextSums, Sums
from .corpus import Corpus
from .job import Job
from .recipe import Recipe
from .shards import Shard, joined, mark_last, shards
from .texts import Text

LONGEST = 4
MOST_ENTRIES = 200_000  # beyond those for single tokens
SMOOTHING = 2.0  # the prediction of a more general context gets the weight of this many observations
NEIGHBOURS = 12
READ_TOGETHER = 8
READING_TIME = 0.7
Observed = tuple[int, TopK]  # how often an n-gram occurred, and the sum of the predictions after it


class WarmTables(Recipe):
    reuses_states = False

    def __init__(self, job: Job, corpus: Corpus) -> None:
        super().__init__(job, corpus)
        self._sums = sum_predictions(self)
        self.tokens = self._sums.observations

    def read(self, texts: Sequence[Text]) -> list[Shard]:
        """It runs the model whole, since any model can have tables, but not every one can be split into layers."""
        model, found = self.job.model, []
        for text in texts:
            logits = model(input_ids=torch.tensor([text.tokens], device=model.device), use_cache=False).logits[0]
            found.append(observations_in(text, logits[self.corpus.shared_prefix : -1]))
        return found

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        contents = Contents("retrieval", warmed_memory(self._sums, self.job.model))
        drafter = RetrievalDrafter(self.job.model, Settings(budget=CALIBRATION_BUDGET), contents)
        calibrate_and_save(self, drafter, contents, training, overwrite)


def observations_in(text: Text, logits: Tensor) -> Shard:
    """The context and the top predictions at each position.

    `logits` are for the last positions of the text, not counting its final token.
    """
    values, tokens = largest(logits.float(), POOL)
    return {
        "contexts": torch.tensor([-1] * (LONGEST - 1) + text.tokens[:-1]).unfold(0, LONGEST, 1)[-len(logits) :],
        "tokens": tokens[:, :TOP],
        "probabilities": values.softmax(dim=-1)[:, :TOP].nan_to_num(),
    }


def sum_predictions(recipe: Recipe) -> ContextSums:
    """Sums the observations of as many texts as the time limit allows. Only the main process gets the sums."""
    job, states, size = recipe.job, recipe.states, len(recipe.corpus.training)

    def make(index: int) -> Shard:
        found = states.of(range(size)[index * READ_TOGETHER : (index + 1) * READ_TOGETHER])
        return joined([{name: one[name] for name in ("contexts", "tokens", "probabilities")} for one in found])

    count, sums, folder = -(-size // READ_TOGETHER), ContextSums(), job.checkpoint.folder / "training"
    # Once training has started, a resumed run must use the same texts, so no more are read.
    until = None if job.broadcast(job.checkpoint.has_trained) else READING_TIME
    with job.bar("Reading text", count, "shard") as bar:
        for shard in shards(job, folder, make, count, until):
            if job.accelerator.is_main_process:
                sums.add(shard)
            bar.advance()
    job.on_main(lambda: mark_last(folder, bar.done - 1))
    return sums


def warmed_memory(sums: ContextSums, model: Any) -> dict[str, Tensor]:
    memory = RetrievalMemory(capacity=2)
    memory.warmed = WarmedTable.of(average_predictions(sums.result(), model.get_input_embeddings().weight))
    return memory.tensors()


def average_predictions(table: Sums, embeddings: Tensor) -> dict[NGram, TopK]:
    """The average prediction after each n-gram, smoothed with a more general one.

    A single token is smoothed with tokens that have similar embeddings, and a longer n-gram with the n-gram that lacks
    its first token.
    """
    is_unigram = table.contexts[:, -2] < 0
    unigrams = {context[0]: found for context, found in _observed(table.rows(is_unigram))}
    entries: dict[NGram, TopK] = {
        (token,): _average(unigrams.get(token, (0, ((), ()))), similar)
        for token, similar in enumerate(_neighbour_predictions(unigrams, embeddings))
    }
    counts: dict[NGram, int] = {}
    for context, found in _observed(table.rows(~is_unigram)):
        if len(counts) >= MOST_ENTRIES:
            break
        # An n-gram that occurs as often as its shorter suffix would only duplicate that entry, so it is skipped.
        if len(context) == 2 or found[0] < counts.get(context[1:], 0):
            entries[context], counts[context] = _average(found, entries[context[1:]]), found[0]
    return entries


def _observed(table: Sums) -> Iterator[tuple[NGram, Observed]]:
    for rows in torch.arange(len(table.keys)).split(4096):
        for context, count, tokens, sums in zip(*(one.tolist() for one in table.rows(rows)[1:]), strict=True):
            real = sum(one > 0 for one in sums)
            yield tuple(token for token in context if token >= 0), (count, (tokens[:real], sums[:real]))


def _average(found: Observed, backoff: TopK | None = None) -> TopK:
    count, sums = found
    if backoff is None:
        return as_top_k(blend([(1 / count, sums)], TOP))
    return as_top_k(blend([(1 / (count + SMOOTHING), sums), (SMOOTHING / (count + SMOOTHING), backoff)], TOP))


def _neighbour_predictions(unigrams: dict[int, Observed], embeddings: Tensor) -> Iterator[TopK]:
    """For every token, the average prediction after the observed tokens with the nearest embeddings.

    This gives an entry to the many tokens that never occur in the training text.
    """
    averages, device = [_average(found) for found in unigrams.values()], embeddings.device
    confidence = torch.tensor([min(count, 4) for count, _ in unigrams.values()], device=device).log() / 2
    known, centre = torch.tensor(list(unigrams), device=device), embeddings.mean(dim=0)
    directions = normalize((embeddings[known] - centre).float())
    for tokens in torch.arange(len(embeddings), device=device).split(1024):
        similarity = normalize((embeddings[tokens] - centre).float()) @ directions.T
        similarity, nearest = similarity.masked_fill(tokens[:, None] == known, -9).topk(min(NEIGHBOURS, len(known)))
        for weights, places in zip(
            (8 * similarity + confidence[nearest]).softmax(dim=-1).tolist(), nearest.tolist(), strict=True
        ):
            yield as_top_k(blend(zip(weights, (averages[place] for place in places), strict=True), TOP))

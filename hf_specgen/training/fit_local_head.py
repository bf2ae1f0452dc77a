"""`train dels`: a local head learns to continue a few tokens. Neither the target nor DFlash runs in its steps."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, dropout

from ..checkpoints import Contents, TargetIdentity, save_drafter
from ..checkpoints.networks import COUNTS, in_16_bits, with_network
from ..networks.dflash import DFlash
from ..networks.local_head import LocalHead, LocalHeadConfig
from ..networks.shared_embeddings import share_embeddings
from ..utils.machine import send
from .corpus import Corpus
from .job import Job
from .padding import padded
from .recipe import Batch, Recipe
from .sampled_softmax import SampledSoftmax
from .tune_fusion import tune_fusion

RANK = 256  # also the size of the GRU's input and state; a larger one would slow every round
# Each step draws its window length from these; most are short, since long drafts are rarely accepted.
LENGTHS = (2, 3, 3, 15)
DECAY, DROPOUT = 7.0, 0.1


class FitLocalHead(Recipe):
    rotates_gradients = True
    learning_rate = 3e-3
    weight_decay = 0.1
    default_epochs = 8.0
    default_batch_size = texts_per_pass = 8

    def __init__(self, job: Job, corpus: Corpus, head: str, dflash: DFlash | None) -> None:
        super().__init__(job, corpus)
        if corpus.training.spans[:, 1].max() < 3:
            raise ValueError("The texts are too short to learn from: give texts of at least three tokens.")
        self._shared, self._dflash = share_embeddings(job.model), (dflash,)  # in a tuple, so that it is no submodule
        size, width = self._shared.head.weight.shape
        self._lengths = LENGTHS if head == "gru" else (1,)
        self._counts = corpus.answer_counts(size)
        self._softmax = SampledSoftmax(self._counts)

        rank = min(RANK, width)
        config = LocalHeadConfig(size, width, rank, rank, None, "projected")
        if head == "gru":
            config = LocalHeadConfig(size, width, rank, rank, min(RANK, 2 * width), "projected", silu=True)
        if head == "gru" and job.checkpoint.is_version_1:
            config = LocalHeadConfig(size, width, rank, width, min(512, 2 * width), silu=True)
        with job.seeded(2):
            self.head = LocalHead(config).to(job.model.device)
        torch.nn.init.zeros_(self.head.rank_to_hidden.weight)
        # Embeddings are small, and training converges fastest on inputs of unit variance. Saving folds this gain into
        # the weights.
        sample = [token for text in corpus.training[:4096] for token in text.tokens[corpus.shared_prefix + 1 : -1]]
        self._gain = 1 / self._shared.embedding[sample[:4096] or [0]].float().std().item()

    def _windows(self, batch: Batch, length: int, first: int) -> Tensor:
        """The answers, cut into windows that each predict `length` tokens, padded with -1. They start at `first`."""
        rows = []
        for text, _ in batch:
            answer = text.tokens[text.first_learned :]
            answer = answer[min(first, max(len(answer) - 2, 0)) :]
            rows.append(torch.tensor(answer + [-1] * length).unfold(0, length + 1, length))
        return torch.cat(rows)

    def _features(self, windows: Tensor, noise: float = 0.0) -> Tensor:
        inputs = self.head.embed(windows[:, :-1], self._shared) * self._gain
        return self.head.features(dropout(self.head(dropout(inputs, noise)), noise))

    def loss(self, batch: Batch) -> Tensor:
        length, device = self._lengths[int(torch.randint(len(self._lengths), ()))], self.job.model.device
        windows = padded(self._windows(batch, length, int(torch.randint(length, ()))), value=-1)
        labels = windows[:, 1:].contiguous()
        tokens, offsets = self._softmax.draw(labels[labels >= 0])
        weights = (labels >= 0) * torch.exp(-torch.arange(length) / DECAY)
        places, windows, tokens, offsets, weights = (
            send(one.numpy(), device) for one in (torch.searchsorted(tokens, labels), windows, tokens, offsets, weights)
        )
        logits = self._features(windows, DROPOUT) @ self.head.output_rows(self._shared, tokens).T + offsets
        losses = cross_entropy(logits.flatten(0, 1), places.flatten(), reduction="none")
        return (losses * weights.flatten()).sum() / weights.sum().clamp(min=1)

    def measure(self, batch: Batch, is_trained: bool) -> dict[str, Tensor]:
        rows, hits = self.head.output_rows(self._shared), []
        for windows in self._windows(batch, 4, 0).split(64):
            guesses = (self._features(windows) @ rows.T).argmax(dim=-1).cpu()
            hits.append((guesses == windows[:, 1:])[windows[:, 1:] >= 0])
        return {"next tokens that the head guesses alone": torch.cat(hits)}

    @torch.no_grad()
    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        reads: Any = (
            self.head.embed_down_proj.weight
            if self.head.config.inputs == "projected"
            else self.head.prefix_gru.weight_ih_l0
        )
        reads *= self._gain
        self._gain = 1.0
        options: dict[str, Any] = {}
        if (dflash := self._dflash[0]) is not None:
            options, figures = tune_fusion(self.job.model, self.corpus.held_out, dflash, self.head, self._counts)
            training["held_out"].update(figures)
        contents = Contents("dels", {COUNTS: self._counts.int()}, options, training)
        contents = with_network(contents, self.head, in_16_bits(self.head.state_dict()))
        save_drafter(contents, TargetIdentity.of(self.job.model), self.job.output, overwrite)

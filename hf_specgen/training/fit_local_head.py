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
from ..runner.exits import Exits
from .block_texts import BlockTexts
from .corpus import Corpus, Text
from .job import Job
from .recipe import Figures, Recipe
from .rotated_adam import RotatedAdam
from .sampled_softmax import SampledSoftmax
from .tune_fusion import tune_fusion

RANK, STATE_SIZE = 256, 512
# Each step draws its window length from these; most are short, since long drafts are rarely accepted.
LENGTHS = (2, 3, 3, 15)
BATCH, EPOCHS = 1024, 8  # the batch size counts predicted tokens
DECAY, DROPOUT = 7.0, 0.1


class FitLocalHead(Recipe):
    optimizer = RotatedAdam
    learning_rate = 3e-3
    weight_decay = 0.1

    def __init__(self, job: Job, corpus: Corpus, head: str, dflash: DFlash | None) -> None:
        super().__init__(job, corpus)
        self._shared, self._dflash = share_embeddings(job.model), dflash
        size, width = self._shared.head.weight.shape
        self._lengths = LENGTHS if head == "gru" else (1,)
        self._windows, self._held_out = self._cut(corpus.training), self._cut(corpus.held_out)
        if not len(self._windows):
            raise ValueError("The texts are too short to learn from: give texts of at least three tokens.")
        self.tokens = len(self._windows)
        self.steps = max(EPOCHS * self.tokens // BATCH, 16)
        answers = [token for text in corpus.training for token in text.tokens[text.prompt_length :]]
        self._counts = torch.tensor(answers).bincount(minlength=size)
        self._softmax = SampledSoftmax(self._counts)

        if dflash is not None:  # read now, because all processes share this work and only the main one runs `save`
            self._tuning = BlockTexts(job, "held-out", corpus.held_out, dflash.config.taps, Exits(job.model))

        rank = min(RANK, width)
        config = LocalHeadConfig(size, width, rank, rank, None, "projected")
        if head == "gru":
            config = LocalHeadConfig(size, width, rank, width, min(STATE_SIZE, 2 * width), silu=True)
        with job.seeded(2):
            self.head = LocalHead(config).to(job.model.device)
        torch.nn.init.zeros_(self.head.rank_to_hidden.weight)
        # Embeddings are small, and training converges fastest on inputs of unit variance. Saving folds this gain into
        # the weights.
        self._gain = 1 / self._shared.embedding[self._windows[:4096, 0].to(job.model.device)].float().std().item()

    def _cut(self, texts: list[Text]) -> Tensor:
        """One window of tokens for each position after the texts' shared prefix, padded with -1."""
        size = 1 + max(self._lengths)
        rows = [torch.zeros(0, size, dtype=torch.long)]
        for text in texts:
            if len(tokens := text.tokens[self.corpus.shared_prefix + 1 :]) > 1:
                rows.append(torch.tensor(tokens + [-1] * (size - 2)).unfold(0, size, 1))
        return torch.cat(rows)

    def _features(self, windows: Tensor, noise: float = 0.0) -> Tensor:
        inputs = self.head.embed(windows[:, :-1], self._shared) * self._gain
        return self.head.features(dropout(self.head(dropout(inputs, noise)), noise))

    def forward(self) -> Tensor:
        length, device = self._lengths[int(torch.randint(len(self._lengths), ()))], self.job.model.device
        windows = self._windows[torch.randint(self.tokens, (BATCH // length,)), : 1 + length]
        labels = windows[:, 1:].contiguous()
        tokens, offsets = self._softmax.draw(labels[labels >= 0])
        logits = self._features(windows, DROPOUT) @ self.head.output_rows(self._shared, tokens).T + offsets.to(device)
        losses = cross_entropy(
            logits.flatten(0, 1), torch.searchsorted(tokens, labels).flatten().to(device), reduction="none"
        )
        weights = ((labels >= 0) * torch.exp(-torch.arange(labels.shape[1]) / DECAY)).flatten().to(device)
        return (losses * weights).sum() / weights.sum()

    @torch.no_grad()
    def evaluate(self, is_trained: bool) -> Figures:
        rows, hits = self.head.output_rows(self._shared), [torch.zeros(0)]
        for windows in self._held_out[::4, :5].split(64):
            guesses = (self._features(windows) @ rows.T).argmax(dim=-1).cpu()
            hits.append((guesses == windows[:, 1:])[windows[:, 1:] >= 0])
        return {"next tokens that the head guesses alone": torch.cat(hits).mean().nan_to_num().item()}

    @torch.no_grad()
    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        reads: Any = (
            self.head.embed_down_proj.weight
            if self.head.config.state_size is None
            else self.head.prefix_gru.weight_ih_l0
        )
        reads *= self._gain
        self._gain = 1.0
        options: dict[str, Any] = {}
        if self._dflash is not None:
            options, figures = tune_fusion(self.job.model, self._tuning, self._dflash, self.head, self._counts)
            training["held_out"].update(figures)
        contents = Contents("dels", {COUNTS: self._counts.int()}, options, training)
        contents = with_network(contents, self.head, in_16_bits(self.head.state_dict()))
        save_drafter(contents, TargetIdentity.of(self.job.model), self.job.output, overwrite)

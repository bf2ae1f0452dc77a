"""What the recipes of drafting networks share: a network learns the frozen model's next few predictions."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..checkpoints import Contents, TargetIdentity, save_drafter
from ..checkpoints.networks import in_16_bits, with_network
from ..hf.config import layer_count, position_limit
from ..networks.layers import LayerConfig
from ..networks.shared_embeddings import share_embeddings
from ..networks.vocabulary import VocabularyConfig
from ..runner.exits import Exits
from .anchors import Anchors, chain_tokens, read_features
from .corpus import Corpus
from .distillation import Distillation
from .job import Job
from .precision import Result, with_16_bit_weights
from .recipe import Batch, Recipe
from .rotated_adam import can_rotate
from .shards import Shard
from .texts import Text
from .writer import ANSWER_TEMPERATURE

WIDE_LEARNING_RATE = 6e-4  # as in the DFlash paper, which also uses AdamW


class DistilNetwork(Recipe):
    method: str
    # The layers whose hidden states the network reads, as shares of the depth. Late ones say most about what follows.
    tap_shares: tuple[float, ...]
    sizes: ClassVar[dict[str, int]]  # its own options, with their defaults
    kv_layers: Sequence[int] = ()  # of the target, whose keys and values the network reads
    rotates_gradients = True
    learning_rate = 1.5e-3
    weight_decay = 0.1
    default_epochs = 3.0
    network: Any

    def __init__(self, job: Job, corpus: Corpus, drafts: int, draft_vocabulary: int) -> None:
        super().__init__(job, corpus)
        if corpus.training.spans[:, 1].max() < 3:
            raise ValueError("The texts are too short to hold a draft: give texts of at least three tokens.")
        self._exits, self.shared, device = Exits(job.model), share_embeddings(job.model), job.model.device
        self.drafts, self.taps = drafts, self.choose_taps()
        size = len(self.shared.head.weight)
        states, tokens = self.sample()
        counts = states["likely"].flatten().bincount(minlength=size) + 4 * tokens.bincount(minlength=size)
        # The text is greedy or sampled at this temperature, so all drafts learn about the same distribution.
        self._distillation = Distillation(
            self._exits, self.ranked(counts + 4 * corpus.answer_counts(size)), draft_vocabulary, ANSWER_TEMPERATURE
        )
        drafted = self._distillation.tokens
        with job.seeded(2):
            self.network = self.build(VocabularyConfig(size, len(drafted) if len(drafted) < size else None), counts)
            if self.network.to(device).vocabulary.draft_size is not None:
                self.network.d2t.copy_(drafted - torch.arange(len(drafted), device=device))
            chosen = torch.randint(len(tokens), (4096,))
            features = states["features"][chosen].to(device).float()
            # Channel magnitudes differ by factors of thousands, so they are normalised. Saving folds this scale into
            # `fc`.
            self._scale = (features.abs().quantile(0.75, dim=0) + 1e-3).bfloat16().float()
            self.initialise(features / self._scale, tokens[chosen].to(device))
        if not can_rotate(self.network.parameters()):
            self.learning_rate, self.texts_per_pass = WIDE_LEARNING_RATE, 1
        # Later drafts get less weight, because they are accepted only when all earlier ones are right.
        self._weights = torch.exp(-torch.arange(drafts, device=device) * 3 / (drafts + 1))

    @classmethod
    def check_model(cls, model: Any, **sizes: int) -> None:
        """Refuses a model that does not suit this network."""

    def ranked(self, counts: Tensor) -> Tensor:
        """A score for each token. Those with the highest form the draft vocabulary."""
        return counts

    def choose_taps(self) -> list[int]:
        return self.taps_in(self.job.model)

    @classmethod
    def taps_in(cls, model: Any) -> list[int]:
        """The last layer is left out because Transformers returns its states after the final norm."""
        depth = layer_count(model)
        return sorted({max(1, min(round(depth * share), depth - 1)) for share in cls.tap_shares})

    @abstractmethod
    def build(self, vocabulary: VocabularyConfig, counts: Tensor) -> Any:
        """The network. `counts` say how common each token is."""

    @abstractmethod
    def initialise(self, features: Tensor, tokens: Tensor) -> None:
        """Sets the network's first weights, from samples of the training text."""

    @abstractmethod
    def draft(self, texts: Sequence[Anchors], features: Sequence[Tensor]) -> Tensor:
        """The input of the output head for the anchors of all texts, [anchors, drafts, width]."""

    def read(self, texts: Sequence[Text]) -> list[Shard]:
        return read_features(self._exits, texts, self.taps, self.kv_layers)

    def run_network(self, texts: Sequence[Anchors], work: Callable[[list[Tensor]], Result]) -> Result:
        """`work` gets each text's normalised features."""

        def run() -> Result:
            like = self.network.like
            return work([text.features.to(like) / self._scale.to(like) for text in texts])

        return with_16_bit_weights(self.network, run)

    def _draft(self, texts: Sequence[Anchors]) -> tuple[Tensor, ...]:
        return self.run_network(texts, partial(self.draft, texts)).split([len(text.positions) for text in texts])

    def _losses(self, text: Anchors, states: Tensor) -> Tensor:
        losses = self._distillation.of_states(states, self.shared.head.weight, text.teacher, text.rows)
        return (losses * self._weights * (text.labels >= 0)).sum(dim=1) / self._weights.sum()

    def loss(self, batch: Batch) -> Tensor:
        texts = [Anchors.drawn(one, self.drafts) for one in batch]
        return torch.cat(list(map(self._losses, texts, self._draft(texts)))).mean()

    def measure(self, batch: Batch, is_trained: bool) -> dict[str, Tensor]:
        head, tokens, found = self.network.head(self.shared), self._distillation.tokens, []
        for text in (part for one in batch for part in Anchors.all_of(one, self.drafts)):
            (states,) = self._draft([text])
            drafts = tokens[head(states.to(head.weight)).argmax(dim=-1)]
            agrees = drafts[:, 0] == text.teacher["likely"][text.rows[:, 0], 0]
            found.append(torch.stack([self._losses(text, states), agrees, chain_tokens(drafts == text.labels)]))
        names = ("loss", "agreement of the first draft", "tokens per pass of a chain")
        return dict(zip(names, torch.cat(found, dim=1), strict=True))

    def unscaled(self) -> dict[str, Tensor]:
        """The weights that differ once the features are no longer normalised."""
        return {"fc.weight": self.network.fc.weight.detach() / self._scale}

    def save(self, training: dict[str, Any], overwrite: bool) -> None:
        weights = self.network.state_dict() | self.unscaled()
        contents = with_network(Contents(self.method, {}, training=training), self.network, in_16_bits(weights))
        save_drafter(contents, TargetIdentity.of(self.job.model), self.job.output, overwrite)

    def layer_config(self, head_norms: bool = True) -> LayerConfig:
        """It does not use grouped-query attention, because keys and values are all that it sees of the text."""
        width = self.shared.embedding.shape[1]
        head_size = 64 if width >= 512 else 32
        heads = max(2, width // head_size * 4 // 3 // 4 * 4)  # a multiple of 4, for tensor parallelism
        rope = {"rope_type": "default", "rope_theta": 1e6}
        longest, inner = min(position_limit(self.job.model), 131072), width * 8 // 3 // 64 * 64 or 64
        return LayerConfig(width, inner, heads, heads, head_size, 1e-6, rope, longest, head_norms=head_norms)

    @torch.no_grad()
    def initialise_plainly(self, tokens: Tensor) -> None:
        """Small random matrices, and a last norm that gives logits of a moderate size."""
        for module in self.network.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.normal_(0, 0.5 * module.in_features**-0.5)
        head_size = self.shared.head.weight[tokens].float().std(dim=0).square().mean().sqrt()
        self.network.norm.weight.fill_(min(1.0, 2 / head_size.item() / self.network.width**0.5))

"""The places in a text from which a network drafts. An anchor is the position of the last known token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..networks.dflash import Blocks, DFlash
from ..networks.target_attention import Context
from ..runner.exits import Exits
from ..utils.machine import send
from .padding import ROWS, padded
from .recipe import ReadText
from .shards import Shard
from .target_states import KEYS_VALUES, states_after, teacher_of
from .texts import Text

MOST_ANCHORS = 256  # of one text in one pass
CONTEXT_ROWS = 128


def read_features(
    exits: Exits, texts: Sequence[Text], taps: Sequence[int], kv_layers: Sequence[int] = ()
) -> list[Shard]:
    """`features` are the hidden states that the network reads. The teacher's rows start at `first_learned`."""
    return [
        {
            "features": torch.cat([states[tap] for tap in taps], dim=-1).bfloat16(),
            **({KEYS_VALUES: states[KEYS_VALUES].bfloat16()} if kv_layers else {}),
            **teacher_of(exits, states[exits.depth][text.first_learned :]),
        }
        for text, states in zip(texts, states_after(exits, texts, [*taps, exits.depth], kv_layers), strict=True)
    ]


class Anchors(NamedTuple):
    positions: Tensor
    features: Tensor  # of all tokens before the last anchor, and padding
    tokens: Tensor  # of the whole text
    teacher: Shard
    # These are [anchors, drafts].
    rows: Tensor  # of the teacher, which predict each draft
    labels: Tensor  # the text's token for each draft, or -1 after its end
    keys_values: Tensor | None  # the target's, of the same tokens as `features`

    @classmethod
    def at(cls, positions: Tensor, read: ReadText, drafts: int) -> "Anchors":
        """`positions` lie on the host."""
        text, features = read.text, read.states["features"]
        features = padded(features[: int(positions.max())], CONTEXT_ROWS)
        if (held := read.states.get(KEYS_VALUES)) is not None:
            held = padded(held[: int(positions.max())], CONTEXT_ROWS)
        tokens = send([*text.tokens, *[-1] * (drafts + CONTEXT_ROWS)], features.device)
        teacher = {"last": padded(read.states["last"]), "likely": read.states["likely"]}
        positions = send(positions.numpy(), features.device)
        places = positions[:, None] + torch.arange(drafts, device=features.device)
        rows = places.clamp(max=len(text.tokens) - 1) - text.first_learned
        return cls(positions, features, tokens, teacher, rows, tokens[places + 1], held)

    @classmethod
    def drawn(cls, read: ReadText, drafts: int) -> "Anchors":
        positions = _positions(read.text)
        count = min(len(positions) // ROWS * ROWS or len(positions), MOST_ANCHORS)
        return cls.at(positions[torch.randperm(len(positions))[:count]], read, drafts)

    @classmethod
    def all_of(cls, read: ReadText, drafts: int) -> list["Anchors"]:
        return [cls.at(positions, read, drafts) for positions in _positions(read.text).split(MOST_ANCHORS)]

    def blocks(self, network: DFlash, features: Tensor) -> Blocks:
        return Blocks(network.read(features, 0), 0, self.positions, self.tokens[self.positions])

    def sees_before(self, ends: Tensor) -> Tensor:
        """[anchors, tokens of `features`]: which come before each anchor's end."""
        return torch.arange(len(self.features), device=ends.device) < ends[:, None]

    def target_context(self, kv_layers: list[int]) -> Context:
        held = self.keys_values
        assert held is not None

        def of_layer(layer: int) -> Sequence[Tensor]:
            return held[:, kv_layers.index(layer)].movedim(0, 2).contiguous().unbind()

        return Context(len(self.positions), of_layer, self.sees_before(self.positions))


def _positions(text: Text) -> Tensor:
    return torch.arange(text.first_learned, max(len(text.tokens) - 1, text.first_learned + 1))


def chain_tokens(hits: Tensor) -> Tensor:
    """The tokens that a pass gives from each chain. `hits` is [..., drafts], True where a draft equals the text."""
    return 1 + hits.float().cumprod(dim=-1).sum(dim=-1)

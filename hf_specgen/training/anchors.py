"""The places in a text from which a network drafts. An anchor is the position of the last known token."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..networks.dflash import Blocks, DFlash
from ..runner.exits import Exits
from ..utils.machine import send
from .padding import ROWS, padded
from .recipe import ReadText
from .shards import Shard
from .target_states import states_after, teacher_of
from .texts import Text

MOST_ANCHORS = 256  # of one text in one pass
CONTEXT_ROWS = 128


def read_features(exits: Exits, texts: Sequence[Text], taps: Sequence[int]) -> list[Shard]:
    """`features` are the hidden states that the network reads. The teacher's rows start at `first_learned`."""
    return [
        {
            "features": torch.cat([states[tap] for tap in taps], dim=-1).bfloat16(),
            **teacher_of(exits, states[exits.depth][text.first_learned :]),
        }
        for text, states in zip(texts, states_after(exits, texts, [*taps, exits.depth]), strict=True)
    ]


class Anchors(NamedTuple):
    positions: Tensor
    features: Tensor  # of all tokens before the last anchor, and padding
    tokens: Tensor  # of the whole text
    teacher: Shard
    # These are [anchors, drafts].
    rows: Tensor  # of the teacher, which predict each draft
    labels: Tensor  # the text's token for each draft, or -1 after its end

    @classmethod
    def at(cls, positions: Tensor, read: ReadText, drafts: int) -> "Anchors":
        """`positions` lie on the host."""
        text, features = read.text, read.states["features"]
        features = padded(features[: int(positions.max())], CONTEXT_ROWS)
        tokens = send([*text.tokens, *[-1] * (drafts + CONTEXT_ROWS)], features.device)
        teacher = {"last": padded(read.states["last"]), "likely": read.states["likely"]}
        positions = send(positions.numpy(), features.device)
        places = positions[:, None] + torch.arange(drafts, device=features.device)
        rows = places.clamp(max=len(text.tokens) - 1) - text.first_learned
        return cls(positions, features, tokens, teacher, rows, tokens[places + 1])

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


def _positions(text: Text) -> Tensor:
    return torch.arange(text.first_learned, max(len(text.tokens) - 1, text.first_learned + 1))


def chain_tokens(hits: Tensor) -> Tensor:
    """The tokens that a pass gives from each chain. `hits` is [..., drafts], True where a draft equals the text."""
    return 1 + hits.float().cumprod(dim=-1).sum(dim=-1)

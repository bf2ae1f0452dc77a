"""The drafter's side: a draft model that answers asks, for all of them in the same passes. It knows nothing of Ray."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from time import monotonic, perf_counter
from typing import Any

import torch
from torch import Tensor

from ...core.top_k import largest, top_k_of
from ...core.tree import TokenPath
from ...hf.config import position_limit
from ...runner import ModelRunner, Unsupported
from ..draft_model.runner import DraftRow, DraftRunner
from ..draft_model.vocabulary import SharedVocabulary, TokenIds
from ..drafts import valid_logits
from .messages import Answer, Ask, Key, Reply, Sampling, Step

LISTED = 64  # tokens that a draft can be sampled from, so that its distribution is small enough to send
IDLE_SECONDS = 600  # after which a text is dropped, since its target may have died without a word
MOST_TEXTS = 1024


@dataclass
class _Text:
    row: DraftRow
    length: int  # as the target has it; `row` may hold less
    used: float = field(default_factory=monotonic)


class DraftWorker:
    """One thread at a time may use it."""

    def __init__(self, model: Any, kernels: bool = True) -> None:
        self._model, self._kernels, self.token_ids = model, kernels, TokenIds.of(model)
        self._vocabulary = SharedVocabulary(self.token_ids.size, self.token_ids.size)
        self.texts: dict[Key, _Text] = {}  # the longest unused first
        try:
            self._runner = self._new_runner()
        except Unsupported as obstacle:
            raise ValueError(f"This model cannot draft in an actor, since {obstacle}: leave `parallel` out.") from None

    def _new_runner(self) -> DraftRunner:
        runner = ModelRunner.of(self._model, self._kernels, graphs=False)
        if obstacle := runner.warm_up(timed=False, is_target=False):
            raise Unsupported(obstacle)
        return DraftRunner(runner.open_empty(), self._vocabulary, closes=False)

    @torch.no_grad()
    def draft(self, asks: Sequence[Ask], ended: Collection[Key] = ()) -> Answer:
        """No two asks may have one key."""
        start = perf_counter()
        try:
            self._drop(ended)
            rows = {ask.key: row for ask in asks if (row := self._read(ask)) is not None}
            self._runner.commit()
            self._runner.read_backlog()
            drafts = self._drafts({rows[ask.key]: ask for ask in asks if ask.key in rows})
        except Exception:  # a pass that broke off may have spoiled any text, and the targets will send them again
            self.texts, self._runner = {}, self._new_runner()
            raise
        replies = [Reply(ask.key, ask.length, drafts[rows[ask.key]] if ask.key in rows else None) for ask in asks]
        self._drop(list(self.texts)[:-MOST_TEXTS])
        self._drop([key for key, text in self.texts.items() if text.used < monotonic() - IDLE_SECONDS])
        return Answer(replies, perf_counter() - start)

    def _drop(self, keys: Collection[Key]) -> None:
        for key in keys:
            if (text := self.texts.pop(key, None)) is not None:
                self._runner.remove(text.row)

    def _read(self, ask: Ask) -> DraftRow | None:
        text = self.texts.get(ask.key)
        if text is not None and ask.known <= text.length <= ask.length:
            tokens = text.row.tokens
            tokens += ask.tokens[text.length - ask.known :]
            if self._runner.has_room(text.row):
                self.texts[ask.key] = _Text(self.texts.pop(ask.key).row, ask.length)
                return text.row
        elif ask.known:
            return None
        else:
            tokens = ask.tokens
        self._drop([ask.key])
        tokens = compressed(tokens, min(ask.context or len(tokens), position_limit(self._model) // 2))
        spelled = self._vocabulary.spelled(tokens)
        row = self._runner.add(self._runner.batch.add(spelled, len(tokens)), tokens, spelled[-1:], len(tokens))
        self.texts[ask.key] = _Text(row, ask.length)
        return row

    def _drafts(self, asks: dict[DraftRow, Ask]) -> dict[DraftRow, dict[TokenPath, list[Step]]]:
        """All drafts grow by a token in each pass. Asks with a fan-out need a first pass for their guesses."""
        drafts: dict[DraftRow, dict[TokenPath, list[Step]]] = {row: {} for row in asks}
        seeds = {row: ask.sampling and torch.Generator().manual_seed(ask.sampling.seed) for row, ask in asks.items()}
        paths = {row: [ask.under_test[:count] for count in range(len(ask.under_test) + 1)] for row, ask in asks.items()}
        while paths:
            for row, (logits, _) in (found := self._runner.next_logits(paths)).items():
                ask, own = asks[row], drafts[row]
                logits = valid_logits(logits, min(ask.vocabulary_size, logits.shape[1]))
                if not own and ask.fan_out:
                    own.update({outcome: [] for outcome in guesses(logits, ask.under_test, ask.fan_out)})
                    continue
                if not own:
                    own[()] = []
                for steps, step in zip(own.values(), _steps(logits, ask.sampling, own, seeds[row]), strict=True):
                    steps.append(step)
            paths = {
                row: [(*outcome, *(step.token for step in steps)) for outcome, steps in own.items()]
                for row in found
                if (own := drafts[row]) and len(next(iter(own.values()))) < asks[row].depth
            }
        return drafts


def compressed(tokens: list[int], most: int) -> list[int]:
    """Of a long text, the start, where instructions are, and the end."""
    head = most // 8
    return list(tokens) if len(tokens) <= most else tokens[:head] + tokens[head - most :]


def guesses(logits: Tensor, under_test: TokenPath, fan_out: Sequence[int]) -> list[TokenPath]:
    """The likeliest outcomes. Where a draft was rejected, the bonus token is another."""
    ranked = largest(logits, max(fan_out) + 1)[1].tolist()
    return [
        (*under_test[:accepted], token)
        for accepted, (tokens, count) in enumerate(zip(ranked, fan_out, strict=True))
        for token in [one for one in tokens if (one,) != under_test[accepted : accepted + 1]][:count]
    ]


def saguaro(probs: Tensor, count: int, scale: float) -> Tensor:
    """`probs` fall along their axis. A rejection then more often gives one of the first few, which are the guesses."""
    probs = torch.cat([probs[:count] * scale, probs[count:]])
    return probs / probs.sum()


def _steps(
    logits: Tensor, sampling: Sampling | None, drafts: dict[TokenPath, list[Step]], generator: Any
) -> list[Step]:
    if sampling is None:
        return [Step(tokens[0], tokens, probs) for tokens, probs in top_k_of(logits, 1)]
    place, steps = len(next(iter(drafts.values()))), []
    for values, tokens in zip(*(one.cpu() for one in largest(logits, LISTED)), strict=True):
        probs = sampling.rule.warp(values[None])[0].softmax(dim=-1)
        if sampling.scale != 1:
            probs = saguaro(probs, sampling.scaled[place], sampling.scale)
        (drawn,), made = sampling.rule.children(values, probs, 1, None, generator)
        listed = tuple(tokens.tolist())
        steps.append(Step(listed[drawn], listed, tuple(probs.tolist()), tuple(values.tolist()), bool(made.sampled)))
    return steps

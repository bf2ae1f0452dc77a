"""Online adaptation, after SpecBlock: between rounds, a network's output head learns from the target's logits.

Only the rows of tokens that have come up are corrected, so a step costs little beside the head itself.
"""

import math
import threading
from collections.abc import Iterable, Mapping, Sequence
from time import perf_counter
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ...checkpoints import Contents
from ...core.draft_budget import DraftBudget
from ...core.protocols import VerifyResult
from ...core.top_k import TOP, TopK
from ...core.tree import TokenPath
from ...hf.config import shallow_copy
from ...utils.machine import send
from ..base import DraftOutput

PART = "adaptation"
MOST_TOKENS = 2048  # beyond so many, the token that has not come up for longest gives up its row
LEARNING_RATE = 3.0
LEAST_ERROR = 0.02  # in a token's probability
PRIOR_GAIN = 0.15  # accepted tokens in a round; it is high, since a gain takes some hundred tokens to show
_updating = threading.Lock()  # not kept on the object, which must stay picklable


class NetworkStep(NamedTuple):
    paths: list[TokenPath]
    output: DraftOutput
    budget: DraftBudget


class _Example(NamedTuple):
    state: Tensor  # the head's input
    predicted: TopK
    wanted: TopK
    emitted: int


class _Weights(NamedTuple):
    rows: Tensor  # [tokens, width]
    places: Tensor  # of those tokens among the logits; a row that is not in use is zero
    moments: Tensor  # the mean and the mean square of the head's input

    def features(self, states: Tensor) -> Tensor:
        """Standardised, since a few large channels would otherwise make all states look alike."""
        mean, square = self.moments
        return torch.nn.functional.normalize((states - mean) * (square - mean.square()).clamp(1e-6).rsqrt(), dim=-1)


class Adaptation:
    """One thread updates it at a time. Others may draft from a half-made update, which is still a valid draft."""

    def __init__(self, tokens: Tensor | None, logit_count: int, width: int, saved: Contents | None) -> None:
        """`tokens` are the target's ids of the logits, if they differ."""
        self._places = {
            token: place for place, token in enumerate(range(logit_count) if tokens is None else tokens.tolist())
        }
        self._weights = _Weights(torch.zeros(0, width), torch.zeros(0, dtype=torch.long), torch.zeros(2, width))
        self._seen, self._gain, self._seconds = 0, PRIOR_GAIN, 0.0
        if saved is not None and (own := saved.under(PART)):
            self._weights, self._seen = _Weights(*(own[name] for name in _Weights._fields)), int(own["seen"])
        self._rows = {place: row for row, place in enumerate(self._weights.places.tolist())}  # oldest first

    def fork(self) -> Self:
        with torch.inference_mode(False):  # a tensor from inference mode could not be written to in a later call
            weights = _Weights(*(one.clone() for one in self._weights))
        return shallow_copy(self, _weights=weights, _rows=dict(self._rows))

    def tensors(self) -> dict[str, Tensor]:
        with _updating:
            (rows, places, moments), count = self._weights, len(self._rows)
            own = {"rows": rows[:count], "places": places[:count], "moments": moments, "seen": torch.tensor(self._seen)}
            return {f"{PART}.{name}": one.clone() for name, one in own.items()}

    def corrected(self, logits: Tensor, states: Tensor) -> Tensor:
        weights = _Weights(*(one.to(logits.device) for one in self._weights))
        shifts = weights.features(states.to(weights.rows)) @ weights.rows.T
        return logits.float().index_add(-1, weights.places, shifts.float())  # autocast may have made them 16 bits

    def learn(self, steps: Sequence[NetworkStep], predicted: Mapping[TokenPath, TopK], result: VerifyResult) -> None:
        """One step of gradient descent along the accepted path, if what adaptation has lately gained pays for it."""
        if not steps[0].budget.is_worth(self._gain, self._seconds):
            # Both estimates drift, so that it is tried again.
            self._gain, self._seconds = self._gain + (PRIOR_GAIN - self._gain) / 512, self._seconds * 0.998
            return
        start = perf_counter()
        with _updating, torch.inference_mode(False), torch.no_grad():
            if examples := list(_examples(steps, predicted, result)):
                self._update(examples)
        self._seconds += (min(perf_counter() - start, 2 * self._seconds + 1e-4) - self._seconds) / 8

    def _update(self, examples: list[_Example]) -> None:
        states = torch.stack([one.state for one in examples]).float().nan_to_num(0, 0, 0)
        errors = [self._errors(one) for one in examples]
        touched = list(dict.fromkeys(place for own in errors for place in own))
        weights, rows = self._rows_for(touched, states.device)
        self._seen += len(states)
        moments = torch.stack([states.mean(dim=0), states.square().mean(dim=0)])
        weights.moments.lerp_(moments, len(states) / self._seen)
        features = weights.features(states)
        shifts = [dict(zip(touched, own, strict=True)) for own in (features @ weights.rows[rows].T).tolist()]
        self._gain += (sum(map(self._gained, examples, shifts)) - self._gain) / 128
        table = states.new_tensor([[own.get(place, 0.0) for place in touched] for own in errors])
        weights.rows.index_add_(0, rows, (table.T @ features).float(), alpha=LEARNING_RATE)

    def _errors(self, example: _Example) -> dict[int, float]:
        """The target's probabilities minus the drafter's. Half of the target's go to the token that it emitted."""
        errors = {token: share / 2 for token, share in zip(*example.wanted, strict=True)}
        errors[example.emitted] = errors.get(example.emitted, 0.0) + 0.5
        for token, share in zip(*example.predicted, strict=True):
            errors[token] = errors.get(token, 0.0) - share
        known = self._places
        return {known[token]: one for token, one in errors.items() if abs(one) > LEAST_ERROR and token in known}

    def _gained(self, example: _Example, shifts: Mapping[int, float]) -> int:
        """1 if the correction made the first choice right, and -1 if it made it wrong."""
        scores = {
            token: math.log(share + 1e-9) - shifts.get(self._places.get(token, -1), 0.0)
            for token, share in zip(*example.predicted, strict=True)
        }
        return (example.predicted[0][0] == example.emitted) - (max(scores, key=scores.__getitem__) == example.emitted)

    def _rows_for(self, places: list[int], device: torch.device) -> tuple[_Weights, Tensor]:
        new = []
        for place in places:
            if (row := self._rows.pop(place, None)) is None:
                row = len(self._rows) if len(self._rows) < MOST_TOKENS else self._rows.pop(next(iter(self._rows)))
                new.append((row, place))
            self._rows[place] = row
        weights = _Weights(*(one.to(device) for one in self._weights))
        if (more := len(self._rows) - len(weights.places)) > 0:
            pad, more = torch.nn.functional.pad, more + -len(self._rows) % 64
            weights = _Weights(pad(weights.rows, (0, 0, 0, more)), pad(weights.places, (0, more)), weights.moments)
        if new:
            rows, own = send(new, device).T
            weights.rows[rows], weights.places[rows] = 0.0, own
        self._weights = weights
        return weights, torch.tensor([self._rows[place] for place in places], dtype=torch.long, device=device)


def _examples(
    steps: Sequence[NetworkStep], predicted: Mapping[TokenPath, TopK], result: VerifyResult
) -> Iterable[_Example]:
    depths = {tuple(result.tokens[:depth]): depth for depth in range(len(result.tokens))}
    for paths, output, _ in steps:
        for index, path in enumerate(paths):
            if (depth := depths.get(path)) is None or output.hidden_states is None:
                continue
            tokens, shares = predicted.get(path) or output.top_k(TOP)[index]  # sampled drafts leave none
            if tokens:
                own = tokens[:TOP], shares[:TOP]
                yield _Example(output.hidden_states[index], own, result.top_k[result.path[depth]], result.tokens[depth])

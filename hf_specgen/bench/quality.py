"""Quality against speed: lossless verification, fixed weights and a learned head on the same problems."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import torch
from huggingface_hub.utils import tqdm

from ..api.tasks import Attempt, Problem, Reward, attempt
from ..core.stats import Totals
from ..verifiers import EnsembleVerifier
from ..verifiers.diversed.mixture import total_variation
from ..verifiers.diversed.verifier import Mixing

LOSSLESS, HEAD, EQUAL = "lossless", "learned head", "fixed, as the head"


@dataclass
class Setting:
    name: str
    verifier: EnsembleVerifier
    attempts: list[Attempt] = field(default_factory=list)
    totals: Totals = field(default_factory=Totals)
    seconds: float = 0.0
    mixed: int = 0  # tokens that were chosen where there were drafts
    summed_acceptance: float = 0.0  # summed over those tokens: the probability that a single draft is accepted
    distance: float = 0.0  # summed over those tokens: the total variation between target and drafter

    def __call__(self, mixing: Mixing) -> None:
        self.mixed += 1
        self.summed_acceptance += mixing.acceptance
        self.distance += total_variation(mixing.target_probs, mixing.draft_probs).item()

    @property
    def mean_weight(self) -> float:
        """When sampling, the fixed weight that would have accepted as many drafts on the same text."""
        return min(max(1 - self.totals.summed_variation / self.distance, 0.0), 1.0) if self.distance else 1.0

    @property
    def acceptance(self) -> float:
        """The mean probability that a single draft is accepted."""
        return self.summed_acceptance / self.mixed if self.mixed else 0.0


def settings_for(weights: Sequence[float], head: EnsembleVerifier | None, limits: Sequence[float]) -> list[Setting]:
    settings = [Setting(f"fixed {one:g}", EnsembleVerifier(one)) for one in dict.fromkeys(weights) if one != 1]
    settings += [Setting(f"limit {one:g}", EnsembleVerifier(max_divergence=one)) for one in dict.fromkeys(limits)]
    if head is not None:
        settings += [Setting(HEAD, head), Setting(EQUAL, EnsembleVerifier(1))]
    return [Setting(LOSSLESS, EnsembleVerifier(1)), *settings]


@dataclass(frozen=True)
class QualityBenchmark:
    model: Any
    tokenizer: Any
    drafter: Any
    reward: Reward
    max_new_tokens: int
    temperature: float
    batch_size: int
    seed: int

    def run(self, problems: Sequence[Problem], settings: Sequence[Setting]) -> None:
        """Runs the settings in turns on each batch.

        The fixed weight that matches the learned head runs after all the others, because it needs the head's mean
        weight.
        """
        batches = [problems[first : first + self.batch_size] for first in range(0, len(problems), self.batch_size)]
        named = {setting.name: setting for setting in settings}
        matched = named.pop(EQUAL, None)
        for setting in named.values():  # warms up, and raises early if a verifier does not fit the models
            self._attempt(problems[:1], setting.verifier, min(self.max_new_tokens, 4))
        with tqdm(total=len(batches) * len(settings), unit="call") as bar:
            for group in [list(named.values()), *([[matched]] if matched else [])]:
                if group[0] is matched:
                    matched.verifier = EnsembleVerifier(round(named[HEAD].mean_weight, 3))
                for index, batch in enumerate(batches):
                    for setting in group:
                        bar.set_description(setting.name)
                        self._measure(batch, setting, index)
                        bar.update()

    def _measure(self, batch: Sequence[Problem], setting: Setting, index: int) -> None:
        torch.manual_seed(self.seed + index)
        start = perf_counter()
        attempts, stats = self._attempt(batch, setting.verifier._watched_by(setting), self.max_new_tokens)
        setting.seconds += perf_counter() - start
        setting.attempts += attempts
        setting.totals.add(stats)

    def _attempt(self, batch: Sequence[Problem], verifier: EnsembleVerifier, length: int) -> Any:
        return attempt(self.model, self.tokenizer, batch, self.reward, length, self.temperature, self.drafter, verifier)

"""One batch of problems, answered with a drafter and scored."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.stats import Speculation
from ...hf.chat import generate_arguments
from ..generation import generate_with
from .problems import Problem
from .rewards import Reward

_PLAIN_OUTPUT = {"return_dict_in_generate": False, "num_return_sequences": 1}


class Attempt(NamedTuple):
    reward: float
    tokens: int
    passes: int  # the passes in which this row took part


def attempt(
    model: Any,
    tokenizer: Any,
    problems: Sequence[Problem],
    reward: Reward | None,
    max_new_tokens: int,
    temperature: float,
    drafter: Any,
    verifier: Any,
) -> tuple[list[Attempt], Speculation]:
    arguments = generate_arguments(model, tokenizer, [one.prompt for one in problems], max_new_tokens, temperature)
    # Collected here because `return_dict_in_generate` would also return the KV cache, and completing that costs passes.
    stats = Speculation()
    generate_with(drafter, model, {**arguments, **_PLAIN_OUTPUT, "verifier": verifier}, stats)
    if stats.fallback:
        raise ValueError(f"Verifiers cannot be compared on this model, since {stats.fallback}: choose another model.")
    attempts = []
    for row, problem in enumerate(problems):
        steps = [one.tokens[row] for one in stats.rounds if row in one.tokens]
        tokens = [token for step in steps for token in step]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        attempts.append(Attempt(reward(text, problem.answer) if reward else 0.0, len(tokens), len(steps)))
    return attempts, stats

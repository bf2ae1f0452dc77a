"""The options of `train diversed`, checked and turned into its recipe."""

import math
import random
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

from ..api.loading import load_drafter
from ..api.tasks import read_problems, resolve_reward
from ..hf.config import layer_count
from ..runner import ModelRunner
from ..utils.data import Example
from .corpus import Corpus, gather_texts
from .fit_ensemble_head import FitEnsembleHead, Goal
from .job import Job
from .recipe import Recipe
from .texts import Text, Texts

ACCEPTANCE, DIVERGENCE, ANSWER_TOKENS = 1.0, 0.05, 128
CHAIN = 4


def checked_goal(reward: Any, acceptance: Any, divergence: Any, answer_tokens: int | None, has_data: bool) -> Goal:
    for name, value in (("acceptance", acceptance), ("divergence", divergence)):
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        if value is not None and not (is_number and 0 <= value < math.inf):
            raise ValueError(f"`{name}` must be a number of at least 0, not {value!r}.")
    if reward is None and acceptance is not None:
        raise ValueError("`acceptance` is weighed against a reward: add `reward`, or set `divergence` instead.")
    if reward is not None and divergence is not None:
        raise ValueError("`divergence` is the goal when there is no `reward`: leave one of them out.")
    if reward is not None and not has_data:
        raise ValueError("`reward` needs problems to score: pass `data`, or leave `reward` out.")
    return Goal(
        None if reward is None else resolve_reward(reward),
        ACCEPTANCE if acceptance is None else float(acceptance),
        DIVERGENCE if divergence is None else float(divergence),
        answer_tokens or ANSWER_TOKENS,
    )


def ensemble_recipe(model: Any, source: Any, goal: Goal) -> Callable[[Job, Sequence[Example] | None], Recipe]:
    drafter = load_drafter(model, source, budget=CHAIN + 1, shape="chain")
    if drafter.lacks_distribution:
        raise ValueError(
            f"A head cannot be trained for this drafter, since {drafter.lacks_distribution}: "
            "use a smaller model or a drafting network."
        )
    widths = (drafter.hidden_size, getattr(model.get_output_embeddings(), "in_features", None))
    if None in widths or not ModelRunner.of(model).returns_hidden_states([layer_count(model)]):
        raise ValueError("A head cannot read the last states of these models: use a fixed `weight` instead.")

    def make(job: Job, examples: Sequence[Example] | None) -> Recipe:
        if examples is None:
            answers = {tuple(text.tokens[: text.prompt_length]): "" for text in gather_texts(job, None)}
        else:
            shuffled = random.Random(job.seed).sample(examples, len(examples))
            problems = read_problems(model, job.tokenizer, shuffled, goal.reward)
            answers = {tuple(problem.prompt): problem.answer for problem in problems}
        corpus = Corpus.of(Texts.of(Text(list(prompt), len(prompt)) for prompt in answers))
        return FitEnsembleHead(job, corpus, drafter, goal, answers)

    return make

"""The part of `bench` that `--reward` turns on."""

import argparse
import random
from collections.abc import Callable
from typing import Any

from ..api.loading import load_drafter
from ..api.tasks import read_problems, resolve_reward
from ..bench.charts import quality_chart
from ..bench.quality import QualityBenchmark, settings_for
from ..bench.quality_report import build_quality_report, quality_table
from ..utils.data import read_examples
from ..verifiers import EnsembleVerifier
from .options import drafter_arguments, drafter_options, load_target
from .results import check_outputs, described, show

WEIGHTS = (0.75, 0.5, 0.25)
BUDGET = 8
_OWN = ("weights", "ensemble_head", "max_divergences")
_SPEED_ONLY = ("methods", "exit_layer", "prompt_tokens", "llama_cpp")


def add_arguments(add: Callable[..., Any]) -> None:
    add("--reward", metavar="exact|rouge|FILE.py:FUNCTION", help="scores the answers to --prompts")
    add("--weights", type=float, nargs="*", metavar="W", help="fixed weights to try (default: 0.75 0.5 0.25)")
    add("--max-divergences", type=float, nargs="+", metavar="D", help="limits to try, in nats per token")
    add("--ensemble-head", metavar="SOURCE", help="adds a learned head, and the fixed weight that accepts as much")


def refuse_own_options(options: argparse.Namespace) -> None:
    if given := [name for name in _OWN if getattr(options, name) is not None]:
        raise ValueError(f"`--{given[0].replace('_', '-')}` compares quality: add `--reward`, or leave it out.")


def run(options: argparse.Namespace) -> int:
    _check(options)
    reward = resolve_reward(options.reward)
    head = None if options.ensemble_head is None else EnsembleVerifier.from_pretrained(options.ensemble_head)
    compared = settings_for(
        WEIGHTS if options.weights is None else options.weights, head, options.max_divergences or ()
    )
    source = drafter_arguments(options.drafter[0] if options.drafter else [options.draft_model])
    # The budget is fixed, because an automatic one follows timing noise, and lossy text depends on the budget.
    arguments = drafter_options(options) | {"budget": options.budget or BUDGET, "remember": not options.forget} | source
    groups: dict[str, list[Any]] = {}
    for example in read_examples(options.prompts):
        groups.setdefault(example.category, []).append(example)
    chooser = random.Random(options.seed)
    examples = [one for group in groups.values() for one in chooser.sample(group, len(group))[: options.per_category]]
    model, tokenizer = load_target(options)
    problems = read_problems(model, tokenizer, examples, reward)
    benchmark = QualityBenchmark(
        model,
        tokenizer,
        load_drafter(model, **arguments),
        reward,
        options.max_new_tokens,
        options.temperature,
        options.batch_size,
        options.seed,
    )
    complete = False
    try:
        benchmark.run(sorted(problems, key=lambda problem: len(problem.prompt)), compared)
        complete = True
    finally:
        if compared[0].attempts:
            report = build_quality_report(compared, described(options, model), complete)
            show(report, quality_table(report), quality_chart, options)
    return 0


def _check(options: argparse.Namespace) -> None:
    if options.prompts is None:
        raise ValueError("`--reward` needs problems to score: pass `--prompts`, with an 'answer' for each prompt.")
    if len(options.drafter) + (options.draft_model is not None) != 1:
        raise ValueError("`--reward` compares verifiers on one drafter: pass one `--draft-model` or `--drafter`.")
    if given := [name for name in _SPEED_ONLY if getattr(options, name)]:
        raise ValueError(f"`--{given[0].replace('_', '-')}` has no use with `--reward`: leave it out.")
    check_outputs(options)

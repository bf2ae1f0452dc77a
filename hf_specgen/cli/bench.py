"""Find the fastest setting for your model and machine, among ours and those of Transformers."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..bench import llama_cpp, methods
from ..bench.advice import best_setting
from ..bench.charts import speed_chart
from ..bench.prompts import BUILT_IN, read_questions, sample_questions
from ..bench.report import build_report, report_table
from ..bench.run import Record, Workload
from ..hf.config import layer_count
from . import bench_quality, bench_server
from .options import add_shared_arguments, count, drafter_arguments, drafter_options, load, load_target, seed, verifier
from .results import check_outputs, described, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, max_new_tokens=128)
    add = parser.add_argument
    add("--draft-model", metavar="ID", help="adds Transformers' assisted generation and our draft-model drafter")
    add(
        "--methods",
        nargs="+",
        choices=methods.NAMES,
        metavar="NAME",
        help=f"any of {', '.join(methods.NAMES)}; plain always runs",
    )
    add(
        "--drafter",
        nargs="+",
        action="append",
        default=[],
        metavar=("SOURCE", "OPTION=VALUE"),
        help="adds a drafter, such as `echo rule=path` or `FOLDER verifier=block`; it can be repeated",
    )
    add("--exit-layer", type=count, metavar="N", help="adds Transformers' own early exit, after N layers")
    add("--llama-cpp", type=Path, nargs="+", default=[], metavar="FILE", help="adds llama.cpp, on the model as GGUF")
    add("--prompts", metavar="FILE|ID", help="Spec-Bench's format, or any that train reads (default: 32 of our own)")
    add("--per-category", type=count, metavar="N", help="questions per category (default: 1; all with --reward)")
    add("--seed", type=seed, default=0, help="for drawing questions, and for sampling (default: 0)")
    add("--batch-size", type=count, default=1, metavar="N", help="default: 1")
    add("--concurrency", type=count, metavar="N", help="time `serve` through HTTP instead, with N clients at once")
    add("--url", help="with --concurrency: time the server at this address, which ends with /v1")
    add("--prompt-tokens", type=count, default=0, metavar="N", help="lengthen shorter prompts to about N tokens")
    add("--forget", action="store_true", help="reset the drafters' tables before every call")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="also draw a chart, as .svg, .png or .pdf")
    add("--overwrite", action="store_true", help="replace files that exist")
    bench_quality.add_arguments(parser.add_argument_group("quality against speed, for lossy verifiers").add_argument)


def run(options: argparse.Namespace) -> int:
    if options.concurrency is not None:
        return bench_server.run(options)
    if options.url is not None:
        raise ValueError("`--url` needs `--concurrency`: add it.")
    if options.reward is not None:
        return bench_quality.run(options)
    bench_quality.refuse_own_options(options)
    options.per_category = options.per_category or 1
    more_drafters = dict(map(_named_drafter, options.drafter))
    names = list(dict.fromkeys([*_chosen_methods(options), *more_drafters]))
    settings = drafter_options(options) | {"remember": not options.forget}
    if options.llama_cpp and options.batch_size > 1:
        raise ValueError("Cannot run llama.cpp: it needs `--batch-size 1`.")
    llama_cpp.check_files(options.llama_cpp)
    check_outputs(options)
    questions = sample_questions(read_questions(options.prompts or BUILT_IN), options.per_category, options.seed)
    model, tokenizer = load_target(options)
    if options.exit_layer and options.exit_layer >= layer_count(model):
        raise ValueError(f"`--exit-layer` must be below the model's {layer_count(model)} layers.")
    workload = Workload(
        model,
        tokenizer,
        options.max_new_tokens,
        options.temperature,
        options.seed,
        options.batch_size,
        options.prompt_tokens,
    )
    longest = workload.longest_text(questions)
    prepared = methods.prepare_methods(
        names,
        model,
        tokenizer,
        lambda: load(options.draft_model, model.dtype, options.device),
        settings,
        workload.warm_up,
        options.exit_layer,
        more_drafters,
    )
    methods.add_peers(prepared, options.llama_cpp, model, longest)

    records: list[Record] = []
    complete = False
    try:
        for finished in workload.run(questions, prepared):
            records += finished
        complete = True
    finally:  # a run can take an hour, so report what was measured even after an interrupt or an error
        if records:
            report = build_report(
                records, described(options, model) | {"methods": [method.name for method in prepared]}, complete
            )
            codes = {method.name: method.code for method in prepared if method.code is not None}
            report["best"] = best_setting(report["overall"], codes, methods.PLAIN)
            show(report, report_table(report), speed_chart, options)
    return 0


def _named_drafter(words: list[str]) -> tuple[str, dict[str, Any]]:
    arguments = drafter_arguments(words)
    rule = arguments["verifier"] = verifier(str(arguments.get("verifier", "match")))
    return " ".join(words) + ("" if rule.lossless else " (lossy)"), arguments


def _chosen_methods(options: argparse.Namespace) -> list[str]:
    obstacles = {}
    if options.draft_model is None:
        obstacles.update(dict.fromkeys(methods.NEED_DRAFT_MODEL, "it needs `--draft-model`"))
    if options.exit_layer is None:
        obstacles[methods.EARLY_EXIT] = "it needs `--exit-layer`"
    if options.batch_size > 1:
        obstacles.update(dict.fromkeys(methods.NEED_ONE_ROW, "it needs `--batch-size 1`"))
    for name, obstacle in obstacles.items():
        if options.methods is None:
            print(f"Leaving out {name}: {obstacle}.", file=sys.stderr)
        elif name in options.methods:
            raise ValueError(f"Cannot run {name}: {obstacle}.")
    wanted = {methods.PLAIN, *(options.methods or methods.NAMES)}
    return [name for name in methods.NAMES if name in wanted and name not in obstacles]

"""PSD against its unmasking policies, on problems with known answers. All settings take turns on each problem.

python -m benchmarks.diffusion --model FOLDER --problems problems/held_out.jsonl
"""

import argparse
import json
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter
from typing import Any

import transformers

import hf_specgen
from hf_specgen.api.tasks.rewards import exact
from hf_specgen.bench.quality_report import wilson
from hf_specgen.core.stats import Totals

SETTINGS: dict[str, dict[str, Any]] = {
    "One at a time": {"policy": "one", "depth": 0},
    "Threshold 0.9": {"depth": 0},
    "PSD, depth 7": {"depth": 7},
    "PSD, depth 7, exact": {"depth": 7, "exact": True},
    "PSD, depth chosen": {},
    "One at a time, PSD, depth 7, exact": {"policy": "one", "depth": 7, "exact": True},
    "Local leap": {"policy": "local-leap", "depth": 0},
    "Top-2": {"policy": "top-k", "depth": 0},
    "Threshold 0.9, prefix cache": {"depth": 0, "prefix_cache": True},
    "Threshold 0.9, without our kernels": {"depth": 0, "kernels": False},
}


@dataclass
class Result:
    totals: Totals = field(default_factory=Totals)
    texts: list[str] = field(default_factory=list)
    seconds: float = 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--problems", type=Path, required=True)
    parser.add_argument("--count", type=int, default=200, help="of problems")
    parser.add_argument("--settings", type=int, default=len(SETTINGS), help="run only the first so many")
    options = parser.parse_args()
    model = transformers.AutoModelForMaskedLM.from_pretrained(options.model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    problems = [json.loads(line) for line in options.problems.read_text().splitlines()][: options.count]

    def answer(question: str, name: str, result: Result) -> None:
        ids, start = tokenizer(question, return_tensors="pt").input_ids, perf_counter()
        output = hf_specgen.generate_diffusion(model, ids, max_new_tokens=32, **SETTINGS[name])
        result.seconds += perf_counter() - start
        result.totals.add(output.speculation)
        result.texts.append(tokenizer.decode(output.sequences[0, ids.shape[1] :], skip_special_tokens=True))

    results = {name: Result() for name in list(SETTINGS)[: options.settings]}
    for name in results:
        answer("How many?", name, Result())  # probes and times the model
    for problem in problems:
        for name, result in results.items():
            answer(problem["prompt"], name, result)
    print("| Setting | Tokens per pass | Accuracy (95%) | Same text as its policy | Time of an answer |")
    print("|---|--:|--:|--:|--:|")
    for name, result in results.items():
        right = sum(exact(text, str(one["answer"])) for text, one in zip(result.texts, problems, strict=True))
        low, high = wilson(right, len(problems))
        policy = SETTINGS[name].get("policy")
        alone = next(own for key, own in results.items() if SETTINGS[key].get("policy") == policy)
        same = sum(text == other for text, other in zip(result.texts, alone.texts, strict=True))
        print(
            f"| {name} | {result.totals.tokens_per_pass:.2f} | {right / len(problems):.1%} ({low:.0%} to {high:.0%}) "
            f"| {same} | {1000 * result.seconds / len(problems):,.0f} ms |"
        )


if __name__ == "__main__":
    main()

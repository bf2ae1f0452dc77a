"""Measures drafts from what the caller already knows: a file in the prompt, a prediction, documents and grammars.

python -m benchmarks.known_text [--model ID] [PART ...]
"""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessor

import hf_specgen
from hf_specgen.bench.measure import Measurement, measure
from hf_specgen.bench.prompts import BUILT_IN, Question, read_questions, sample_questions
from hf_specgen.drafters.guided_proposer import GuidedProposer
from hf_specgen.drafters.retrieval import RetrievalDrafter
from hf_specgen.hf.chat import encode, generate_arguments

LOOKUPS = [(drafts, ngram) for ngram in (2, 6) for drafts in (15, 31, 63)]


class Opaque(LogitsProcessor):
    """Hides a grammar from the drafts."""

    def __init__(self, processor: Any) -> None:
        self._processor = processor

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self._processor(input_ids, scores)


class WithoutCopying(RetrievalDrafter):
    has_retrieval = False


class Bench:
    def __init__(self, name: str, dtype: str, prompts: str) -> None:
        self.model, self.tokenizer = (
            AutoModelForCausalLM.from_pretrained(name, dtype=dtype),
            AutoTokenizer.from_pretrained(name),
        )
        self.questions = read_questions(prompts)

    def of(self, category: str) -> list[Question]:
        return [question for question in self.questions if question.category == category]

    def run(self, question: Question, tokens: int, **options: Any) -> Measurement:
        rows = [encode(self.tokenizer, question.turns[:1])]
        return measure(self.model, generate_arguments(self.model, self.tokenizer, rows, tokens, 0) | options, None)

    def drafter(self, budget: int | None, **options: Any) -> Any:
        return hf_specgen.load_drafter(self.model, budget=budget, remember=False, **options)

    def edits(self) -> None:
        methods: dict[str, dict[str, Any]] = {
            "ours, budget=64": {"assistant_model": self.drafter(64)},
            "ours": {"assistant_model": self.drafter(None)},
            "ours, kernels=False": {"assistant_model": self.drafter(None, kernels=False)},
        }
        for drafts, ngram in LOOKUPS:
            methods[f"prompt lookup, {drafts} drafts after {ngram} tokens"] = {
                "prompt_lookup_num_tokens": drafts,
                "max_matching_ngram_size": ngram,
            }
        found: dict[str, list[Measurement]] = {name: [] for name in methods}
        for question in self.of("edit"):
            for name, options in methods.items():  # in turns, so that a slow spell hits them all
                found[name].append(self.run(question, 640, **options))
        for name, own in found.items():
            rate = sum(one.tokens for one in own) / sum(one.seconds for one in own)
            print(f"{name}: {_per_pass(own):.1f} tokens a pass {[one.passes for one in own]}, {rate:.1f} tokens/s")

    def predictions(self) -> None:
        drafter = self.drafter(32)
        found: dict[str, list[Measurement]] = {}
        for question in self.of("qa")[:4]:
            unaided = self.run(question, 96, min_new_tokens=96, assistant_model=drafter)
            answer, other = unaided.answers[0], self.tokenizer.encode(self.of("summarization")[0].turns[0])
            thirds = [answer[start : start + 30] for start in range(0, 96, 30)]
            predictions = {
                "exact": answer,
                "a token replaced in every 30": [token for part in thirds for token in [*part[:29], *other[:1]]],
                "3 tokens too many in every 30": [token for part in thirds for token in [*part, *other[:3]]],
                "3 tokens missing in every 30": [token for part in thirds for token in part[:27]],
                "halves swapped": answer[48:] + answer[:48],
                "wrong": other[:96],
            }
            found.setdefault("no prediction", []).append(unaided)
            for name, prediction in predictions.items():
                one = self.run(question, 96, min_new_tokens=96, assistant_model=drafter, prediction=prediction)
                found.setdefault(name, []).append(one)
        for name, own in found.items():
            print(f"{name}: {_per_pass(own):.1f} tokens a pass {[one.passes for one in own]}")

    def grammars(self) -> None:
        drafter = self.drafter(16)
        for name, wrap in {"hidden from drafts": Opaque, "seen by drafts": lambda one: one}.items():
            found = []
            for question in self.of("json"):
                grammar = hf_specgen.GrammarLogitsProcessor(self.tokenizer, json_schema=question.json_schema)
                found.append(self.run(question, 128, assistant_model=drafter, logits_processor=[wrap(grammar)]))
            print(f"JSON schemas, {name}: {_per_pass(found):.2f} tokens a pass")
        text = iter(self.tokenizer.encode(self.of("summarization")[0].turns[0]))
        one = self.run(self.of("qa")[0], 96, assistant_model=drafter, prefix_allowed_tokens_fn=lambda *_: [next(text)])
        print(f"one legal token a step: {_per_pass([one]):.1f} tokens a pass")

    def chat(self) -> None:
        """What copying costs where little is copied: tokens a pass with and without it, and the time for drafting."""
        questions = sample_questions([one for one in self.questions if one.category not in ("edit", "json")], 6, 0)
        drafters = {name: hf_specgen.load_drafter(self.model, budget=16) for name in ("without", "with")}
        drafters["without"].__class__ = WithoutCopying
        found: dict[str, dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
        for question in questions:
            for name, drafter in drafters.items():
                found[question.category][name].append(self.run(question, 80, assistant_model=drafter))
        for category, own in found.items():
            print(f"{category}:", ", ".join(f"{_per_pass(one):.2f} tokens a pass {name}" for name, one in own.items()))

    def drafting(self) -> None:
        seconds: dict[str, float] = defaultdict(float)

        def timed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
            def run(*arguments: Any) -> Any:
                start, result = perf_counter(), function(*arguments)
                seconds[name] += perf_counter() - start
                return result

            return run

        drafter = hf_specgen.load_drafter(self.model)
        with ExitStack() as stack:
            for name in ("is_sure", "propose", "observe"):
                stack.enter_context(patch.object(GuidedProposer, name, timed(name, getattr(GuidedProposer, name))))
            found = [self.run(one, 80, assistant_model=drafter) for one in sample_questions(self.questions, 2, 0)]
        decoding = sum(one.seconds - one.first_token_seconds for one in found)
        print(f"drafting and learning: {sum(seconds.values()) / decoding:.1%} of decoding time, {dict(seconds)}")

    def documents(self) -> None:
        """Transformers' source code stands for a repository."""
        files = sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))[:400]
        tokens = np.concatenate(self.tokenizer([file.read_text() for file in files], verbose=False).input_ids)
        for count in (10_000, 1_000_000, 4_000_000):
            drafter = self.drafter(16)
            indexing = _seconds(drafter.add_documents, tokens[:count])
            index, texts = drafter.documents.indexes[0], tokens[-64_000:].reshape(-1, 64).tolist()
            searching = sum(_seconds(index.longest_matches, text) for text in texts) / len(texts)
            print(f"{len(index):,} tokens: indexed in {indexing:.2f} s, searched in {1e6 * searching:.0f} µs a round")


def _per_pass(found: list[Measurement]) -> float:
    return sum(one.tokens for one in found) / sum(one.passes for one in found)


def _seconds(function: Callable[[Any], Any], argument: Any) -> float:
    start = perf_counter()
    function(argument)
    return perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["edits", "predictions", "grammars", "chat", "drafting", "documents"]
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--prompts", default=BUILT_IN)
    chosen = parser.parse_args()
    bench = Bench(chosen.model, chosen.dtype, chosen.prompts)
    with torch.no_grad():
        for part in chosen.parts:
            getattr(bench, part)()

"""Measures the example drafters against each other, and the agreement at which ECHO's inner loop starts to pay.

python -m benchmarks.trained [--prompts FILE] [--per-category N] [PART ...]
"""

import argparse
import random
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_specgen import load_drafter
from hf_specgen.bench.measure import Measurement, measure
from hf_specgen.bench.prompts import BUILT_IN, read_questions, sample_questions
from hf_specgen.core.top_k import TopK
from hf_specgen.core.tree import Tree
from hf_specgen.drafters.echo.drafter import ADAPTER
from hf_specgen.drafters.echo.early_exit import EarlyExitBatch
from hf_specgen.drafters.echo.states import RerankState
from hf_specgen.drafters.retrieval import RetrievalDrafter
from hf_specgen.hf.chat import encode, generate_arguments
from hf_specgen.runner.batch import Nodes
from hf_specgen.runner.layers import LayerGate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXITS, AGREEMENTS = (4, 8, 11, 22), (0.5, 0.7, 0.9)


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.model, self.tokenizer = AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
        questions = sample_questions(read_questions(options.prompts), options.per_category, seed=0)
        self.rows = [encode(self.tokenizer, question.turns[:1]) for question in questions]
        self.folder, self.tokens = options.drafters, options.max_new_tokens

    def load(self, name: str, **options: Any) -> Any:
        return load_drafter(self.model, self.folder / name, **options)

    def run(self, rows: list[list[int]], drafter: Any) -> Measurement:
        arguments = generate_arguments(self.model, self.tokenizer, rows, self.tokens, 0)
        return measure(self.model, arguments | {"assistant_model": drafter}, None)

    def compare(
        self,
        drafters: dict[str, Any],
        before_row: Callable[[list[int]], None] = lambda _: None,
        rows: list[list[int]] | None = None,
        batch_size: int = 1,
    ) -> None:
        """Speeds are those of decoding, against the first drafter's. Its median over prompts withstands slow spells."""
        found: dict[str, list[Measurement]] = {name: [] for name in drafters}
        rows = rows or self.rows
        for start in range(0, len(rows), batch_size):
            before_row(rows[start])
            for name in random.Random(start).sample(list(drafters), len(drafters)):
                found[name].append(self.run(rows[start : start + batch_size], drafters[name]))
        first = next(iter(found.values()))
        for name, own in found.items():
            tokens, passes = sum(one.tokens - 1 for one in own), sum(one.passes - 1 for one in own)
            seconds = sum(one.seconds - one.first_token_seconds for one in own)
            pairs = [(one, base) for one, base in zip(own, first, strict=True) if min(one.tokens, base.tokens) > 8]
            speed = median(one.decoding_rate / base.decoding_rate for one, base in pairs)
            print(
                f"{name}: {tokens / passes:.3f} tokens a pass, {1e3 * seconds / passes:.1f} ms a round "
                f"(median {median(_round(one) / _round(base) for one, base in pairs):.3f}×), "
                f"{tokens / seconds:.1f} tokens/s (median {speed:.3f}×), "
                f"{sum(one.early_compared for one in own) / tokens:.0%} of tokens seen early",
                flush=True,
            )

    def chains(self) -> None:
        fixed: dict[str, Any] = {"budget": 16, "shape": "chain"}
        head = self.folder / "dels"
        self.compare(
            {"DFlash": self.load("dflash", **fixed), "DeLS-Spec": self.load("dflash", local_head=head, **fixed)}
        )

    def trees(self) -> None:
        dels = self.load("dflash", local_head=self.folder / "dels", budget=16)
        self.compare({"DFlash": self.load("dflash", budget=16), "DeLS-Spec": dels})

    def tables(self) -> None:
        self.compare({"empty": load_drafter(self.model, budget=16), "warmed": self.load("retrieval", budget=16)})

    def merged(self) -> None:
        dels = self.load("dflash", local_head=self.folder / "dels", retrieval=True)
        self.compare({"retrieval": load_drafter(self.model), "DeLS-Spec with retrieval": dels})

    def echo(self) -> None:
        echo = self.load("echo")
        saved = echo.contents()
        tables = replace(saved, tensors={name: one for name, one in saved.tensors.items() if ADAPTER not in name})
        self.compare({"retrieval with its tables": RetrievalDrafter(self.model, echo.settings, tables), "ECHO": echo})

    def echo_costs(self) -> None:
        """The time of one step of the inner loop on four nodes, over that of a whole pass on them."""
        copy: Any = load_drafter(self.model, "self")
        tree, runner = Tree.chain(self.rows[0][-4:]), copy.runner_for(self.model)
        for layers in EXITS:
            batch: Any = runner.open_empty(EarlyExitBatch, exit_layer=layers)
            batch.append({batch.add(self.rows[0][:-4], 16): []})
            low_bit, work = batch.view_of(copy._draft_model(runner, fused=True)), {0: Nodes.all(tree)}
            gate, shortlist = LayerGate(low_bit), batch._shortlist
            seconds: dict[str, list[float]] = {}
            for name in ["whole pass", "whole head", "shortlist", "all layers in 4 bits", "4 bits"] * 15:
                batch._shortlist, batch._explored, start = (
                    shortlist if name == "shortlist" else None,
                    {},
                    perf_counter(),
                )
                if name.endswith("4 bits"):
                    with gate.set(range(layers, 99) if name == "4 bits" else (), {}):
                        batch.run_drafts(low_bit, work)
                else:
                    (batch.run(work) if name == "whole pass" else batch.explore({0: tree}, likely=self.rows[0]))
                seconds.setdefault(name, []).append(perf_counter() - start)
            whole = median(seconds.pop("whole pass"))
            print(f"{layers} layers:", ", ".join(f"{name} {median(own) / whole:.2f}" for name, own in seconds.items()))

    def echo_break_even(self) -> None:
        """The early layers really run, but their predictions are replaced by ones of a set quality."""
        plain = load_drafter(self.model, remember=False)
        text: list[int] = []

        def write(row: list[int]) -> None:
            text[:] = row + self.run([row], plain).answers[0]

        drafters = {"retrieval": load_drafter(self.model)}
        for layers in EXITS:
            for agreement in AGREEMENTS:
                echo: Any = load_drafter(self.model, "echo", exit_layer=layers)
                echo._state_kind = type("Simulated", (SimulatedState,), {"text": text, "agreement": agreement})
                drafters[f"{layers} layers, agreement {agreement}"] = echo
        self.compare(drafters, write)


class SimulatedState(RerankState):
    """Its confidence varies from token to token, and is the chance that its first choice is right."""

    text: list[int]
    agreement: float

    def take(self, tree: Tree, nodes: list[int], predictions: list[TopK]) -> None:
        simulated: list[TopK] = []
        for node, (tokens, _) in zip(nodes, predictions, strict=True):
            path, start = list(tree.path_to(node)), len(self.tokens)
            chance = random.Random(hash((start + len(path), *path[-1:])))
            confidence, draw = chance.betavariate(2 * self.agreement, 2 - 2 * self.agreement), chance.random()
            right = self.text[start + len(path) :][:1] if self.text[start : start + len(path)] == path else []
            order = [token for token in tokens if token not in right][:2]
            order.insert(0 if draw < confidence else 1 if draw < (1 + confidence) / 2 else 2, [*right, order[-1]][0])
            simulated.append(
                (tuple(dict.fromkeys(order[:2])), (confidence, (1 - confidence) / 2)[: len(set(order[:2]))])
            )
        super().take(tree, nodes, simulated)


def _round(one: Measurement) -> float:
    return (one.seconds - one.first_token_seconds) / (one.passes - 1)


def main(kind: type[Bench], parts: list[str], about: str | None) -> None:
    parser = argparse.ArgumentParser(description=about)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)} (default: all)")
    parser.add_argument("--prompts", default=BUILT_IN)
    parser.add_argument("--per-category", type=int, default=2)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--drafters", type=Path, default=Path(__file__).parents[1] / "examples" / "drafters")
    options = parser.parse_args()
    bench = kind(options)
    for part in options.parts or parts:
        print(f"== {part}")
        getattr(bench, part)()


if __name__ == "__main__":
    main(Bench, ["chains", "trees", "tables", "merged", "echo", "echo_costs", "echo_break_even"], __doc__)

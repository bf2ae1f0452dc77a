import pytest
import torch
from rich.console import Console

from hf_specgen.bench.advice import best_setting, drafter_code
from hf_specgen.bench.measure import Measurement, measure
from hf_specgen.bench.report import build_report, report_table
from hf_specgen.bench.run import Record

from ..support.tiny import random_prompts

RECORDS = [
    Record("plain", "[red]qa", ["1"], 1, 5, 11, 11, 1.0, 11.0, 100, [True], []),
    Record("plain", "rag", ["2"], 1, 5, 31, 31, 3.0, 33.0, 300, [True], []),
    Record("retrieval", "[red]qa", ["1"], 1, 5, 11, 10, 0.5, 8.5, 120, [True], [], 40, 1, 5),
    Record("retrieval", "rag", ["2"], 1, 5, 31, 11, 1.5, 13.5, 110, [False], [0.125], 44, 4, 15),
]


def test_the_summary_pools_tokens_and_time():
    assert build_report(RECORDS, {}, True)["overall"]["retrieval"] == {
        "calls": 2,
        "tokens": 42,
        "tokens_per_pass": 2.0,
        "tokens_per_row_pass": 2.0,
        "decoding_rate": 2.0,
        "first_token_seconds": 1.0,
        "whole_call_rate": pytest.approx(42 / 22),
        "peak_bytes": 120,
        "equal": 1,
        "outputs": 2,
        "largest_logit_gap": 0.125,
        "layer_passes_per_token": 2.0,
        "early_agreement": 0.25,
        "acceptance": None,
        "optimal_acceptance": None,
        "hit_rate": None,
        "waiting_share": None,
    }


def test_the_table_shows_speedups_and_keeps_categories_as_text():
    console = Console(record=True, width=100)
    console.print(report_table(build_report(RECORDS, {}, True)))
    text = console.export_text()
    assert all(part in text for part in ("[red]qa", "1.25×", "2.50×", "2.00×", "1/2"))
    uncounted, counted = (line.split()[-2:] for line in text.splitlines()[-2:])
    assert (uncounted, counted) == (["-", "-"], ["2.0", "0.25"])


def test_the_gap_is_taken_where_the_answers_first_differ():
    leaders = [
        (torch.tensor([[9.0, 1.0]]), torch.tensor([[5, 6]])),
        (torch.tensor([[4.0, 3.75]]), torch.tensor([[7, 8]])),
    ]
    plain = Measurement([[5, 7]], 2, 0, 1, None, leaders)
    assert (plain.gap_to(0, [5, 8]), plain.gap_to(0, [5, 7])) == (0.25, None)


def test_a_call_is_counted_by_its_passes(llama):
    result = measure(llama, {**random_prompts([12, 4]), "max_new_tokens": 7}, seed=0)
    assert (result.tokens, result.passes) == (14, 7)
    assert 0 < result.first_token_seconds < result.seconds
    assert not llama._forward_hooks


def test_the_best_setting_counts_the_first_token_and_not_the_length_of_answers():
    def call(method, tokens, first, rate):
        return Record(method, "qa", ["1"], 1, 5, tokens, 1, first, first + (tokens - 1) / rate, 0, [True], [])

    calls = [
        call("plain", 11, 10, 1),
        call("slow start", 11, 14, 10),
        call("talkative", 1001, 10, 2),
        call("best", 11, 6, 2.5),
        call("close", 11, 6.2, 2.5),
        call("lossy", 11, 1, 100),
    ]
    codes = {one.method: {"argument": repr(one.method)} for one in calls[:-1]}
    assert best_setting(build_report(calls, {}, True)["overall"], codes, "plain") == {
        "method": "best",
        "speedup": pytest.approx(2),
        "close": ["close"],
        "python": "setting = dict(argument='best')",
    }


def test_a_drafter_is_written_without_its_defaults_and_with_its_source_quoted():
    options = {"source": "it's", "budget": None, "shape": "chain", "remember": False, "local_head": None}
    assert drafter_code(options) == """hf_specgen.load_drafter(model, "it's", shape='chain', local_head=None)"""

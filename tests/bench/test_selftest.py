import os
import time
from functools import partial

import pytest
import torch

from hf_specgen.bench.selftest import checks, models, speed, steps
from hf_specgen.cli import main, selftest
from hf_specgen.runner.replay import round as device_round

from ..support.stand_in import Graph

CPU = torch.device("cpu")
NEED_REAL_KERNELS = ("a 4-bit copy", "the Triton kernel for rotary embeddings")  # the CPU's, and CUDA's
NAMES = [name for name in checks.all_checks(CPU) if name not in NEED_REAL_KERNELS]


@pytest.fixture
def own_models():
    models.tiny_model.cache_clear()
    yield
    models.tiny_model.cache_clear()


@pytest.mark.parametrize("name", [pytest.param(one, marks=[pytest.mark.slow] * (one != "retrieval")) for one in NAMES])
def test_each_check_passes_with_graphs(stand_in, name):
    outcome = steps.attempt(checks.all_checks(CPU)[name])
    assert outcome.status == steps.PASSED, outcome.detail
    assert stand_in.counts["replays"] > 0 or name == "ECHO"


@pytest.mark.gpu
@pytest.mark.parametrize("name", checks.all_checks(CPU))
def test_each_check_passes_on_cuda(name):
    outcome = steps.attempt(checks.all_checks(torch.device("cuda", 0))[name])
    assert outcome.status != steps.FAILED, outcome.detail


@pytest.mark.usefixtures("stand_in", "own_models")
def test_wrong_text_is_a_failure(monkeypatch):
    def without_moving_keys(self, inputs, run=device_round.DeviceRound.__call__):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(device_round.KVPool, "copy_slots", lambda *_: None)
            return run(self, inputs)

    monkeypatch.setattr(device_round.DeviceRound, "__call__", without_moving_keys)
    assert steps.attempt(partial(checks.same_text, CPU, "dflash", budget=64)) == (
        steps.FAILED,
        "the text differs from plain decoding's",
    )


@pytest.mark.usefixtures("stand_in", "own_models")
def test_a_fast_path_that_gives_way_is_a_failure(monkeypatch):
    monkeypatch.setattr(Graph, "replay", lambda _: None)
    outcome = steps.attempt(checks.all_checks(CPU)["retrieval"])
    assert outcome.status == steps.FAILED
    assert "runs without CUDA graphs" in outcome.detail


def test_the_shapes_have_their_names_sizes_and_must_fit(monkeypatch):
    assert [round(models.parameter_count(shape) / 1e9, 1) for shape in ("1B", "8B")] == [1.2, 8.0]
    monkeypatch.setattr(speed, "free_memory", lambda _: 2**33)
    assert steps.attempt(partial(speed.plain, speed.Subject("8B", CPU))) == (
        steps.SKIPPED,
        "it needs 19 GiB, and 8 are free",
    )


@pytest.mark.slow
def test_it_goes_on_after_an_error_a_crash_and_a_hang():
    later = time.monotonic() + 600
    plan = [partial(int, "x"), partial(os._exit, 3), partial(str, "fine")]
    found = steps.outcomes(plan := [steps.Step("", run, later) for run in plan], CPU)
    assert [next(found).status for _ in plan] == [steps.FAILED, steps.FAILED, steps.PASSED]
    plan.append(steps.Step("", partial(time.sleep, 600), time.monotonic() + 1))
    plan.append(steps.Step("", partial(str, "too late"), time.monotonic()))
    assert [outcome.detail for outcome in found] == ["stopped when its time was up", "out of time"]


def test_the_command_prints_a_report(stand_in, saved_llama, monkeypatch, capsys):
    monkeypatch.setattr(steps, "outcomes", lambda plan, _: (steps.attempt(step.run) for step in plan))
    monkeypatch.setattr(checks, "all_checks", lambda _: {"a broken one": lambda: 1 / 0})
    monkeypatch.setattr(speed, "compiled", speed.plain)
    monkeypatch.setattr(speed, "QUESTIONS", ("abc", "abcabc"))
    monkeypatch.setattr(speed, "_loaded", {})
    assert main(["selftest", "--model", str(saved_llama), "--device", "cpu"]) == 1
    report = capsys.readouterr().out
    assert "torch 2." in report
    assert "ZeroDivisionError" in report
    assert report.count("tokens/s") == 4
    assert "6 ok, 1 failed, 0 skipped" in report
    assert selftest.SECONDS < 300
    assert main(["selftest", "--model", str(saved_llama / "missing")]) == 2

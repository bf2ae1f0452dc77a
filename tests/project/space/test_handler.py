"""What Compare does, on a stand-in model, with and without a stand-in for ZeroGPU."""

import re
import sys
import time

import pytest

from .stand_ins import Spaces, imported

ENDLESS = "x" * 200


@pytest.fixture
def handler(model):
    with imported("handler", model) as module:
        yield module


def compare(handler, prompt, visitor=None, number=1, budget="Automatic", temperature=0, tokens=96):
    return handler.compare(visitor or handler.Visitor(), number, prompt, "Retrieval", budget, temperature, tokens)


def until(updates, words):
    return next(update for update in updates if words in update["status"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": None}, "The prompt is empty"),
        ({"prompt": " \n\u3000"}, "The prompt is empty"),
        ({"prompt": "a" * 1001}, "The prompt has 1,001 characters: shorten it to 1,000."),
        ({"prompt": "🌿" * 100}, "The prompt takes 401 tokens: shorten it to 400."),
        ({"tokens": None}, "Set “New tokens” to a number from 8 to 128."),
        ({"tokens": 129}, "Set “New tokens” to a number from 8 to 128."),
        ({"temperature": -1}, "Set “Temperature” to a number from 0 to 1.5."),
        ({"budget": None}, "Pick one of the listed values"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing_else(handler, model, options, message):
    (update,) = compare(handler, **{"prompt": "a", **options})
    assert (list(update), model.calls) == (["problem"], 0)
    assert update["problem"].startswith(message)


def edit(handler, file, change):
    return list(handler.compare(handler.Visitor(), 1, "", "Retrieval", "8", 0, None, "Edit a file", file, change))


def test_a_file_is_the_prediction_and_gets_room_for_its_length(handler, model):
    assert "Equal" in edit(handler, "x = 1\n" * 30, "Rename x.")[-1]["figures"]
    assert (model.prediction, model.max_new_tokens) == ("x = 1\n" * 30, 180 + 48)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        (" ", "a", "The file is empty"),
        ("a", None, "The change is empty"),
        ("a" * 257, "a", "The file takes 257 tokens"),
        ("a", "a" * 201, "The change has 201 characters"),
    ],
)
def test_a_bad_edit_is_refused(handler, model, file, change, message):
    (update,) = edit(handler, file, change)
    assert (update["problem"].startswith(message), model.calls) == (True, 0)


def test_accepted_drafts_are_marked_and_counted(handler):
    *_, last = compare(handler, "abcde\ud83c")  # it ends with half an emoji
    assert re.findall('"drafted">(.)', last["fast"]) == ["b", "c", "e", "?"]
    assert "drafted" not in last["plain"]
    assert re.findall("<b>(.*?)</b>", last["figures"]) == ["Equal", "2.33", "4 of 6"]


@pytest.mark.parametrize(("length", "cut_off"), [(6, False), (7, False), (8, True)])
def test_an_answer_is_cut_off_only_if_it_did_not_end(handler, length, cut_off):
    *_, last = compare(handler, "a" * length, tokens=8)
    assert ["Cut off at the limit of 8 tokens." in last[side] for side in ("plain", "fast")] == [cut_off] * 2


def test_a_call_that_ran_plain_gives_its_reason(handler, model):
    model.fallback = "the model has a hook"
    *_, last = compare(handler, "abc")
    assert last["status"] == "No winner: Retrieval ran without drafts, because the model has a hook."
    assert (last["figures"], last["rounds"]) == ("", "")


@pytest.mark.parametrize(("side", "calls"), [("Plain decoding", 1), ("Retrieval", 2)])
def test_stop_keeps_the_text_and_frees_the_model(handler, model, side, calls):
    model.seconds["plain" if calls == 1 else "fast"] = 0.1
    updates = compare(handler, ENDLESS, visitor := handler.Visitor())
    until(updates, f"{side} is writing")
    visitor.stop_up_to(1)
    (last,) = updates
    assert (last["status"], ">x<" in last["plain"], model.calls) == ("Stopped.", True, calls)
    start = time.monotonic()
    assert "Equal" in [*compare(handler, "a", visitor, 2)][-1]["figures"]
    assert time.monotonic() - start < 5  # the stopped call had more than 9 s left


def test_a_stop_that_overtakes_its_comparison_still_stops_it(handler, model):
    (visitor := handler.Visitor()).stop_up_to(1)
    visitor.stop_up_to(0)
    assert [update["status"] for update in compare(handler, "a", visitor)] == ["Stopped."]
    assert list(compare(handler, "a", visitor)) == [{}]  # the same number again
    assert model.calls == 0


def test_comparisons_wait_in_order_and_the_line_has_an_end(handler):
    line = [compare(handler, "a") for _ in range(10)]
    first, second, third, *_, last = (next(updates) for updates in line)
    assert [update["status"] for update in (first, second, third)] == [
        "Getting ready…",
        "Waiting: 1 comparison is ahead of yours…",
        "Waiting: 2 comparisons are ahead of yours…",
    ]
    assert last == {"problem": "8 comparisons are already waiting: try again in a minute."}
    line[0].close()
    assert [next(updates)["status"] for updates in line[1:3]] == [first["status"], second["status"]]


def test_a_failure_is_reported_and_frees_the_turn(handler, model):
    model.error, updates = MemoryError(), compare(handler, "a")
    until(updates, "could not be finished")
    with pytest.raises(MemoryError):
        next(updates)
    assert next(compare(handler, "a"))["status"] == "Getting ready…"


@pytest.fixture
def spaces():
    return Spaces()


@pytest.fixture
def on_zero_gpu(model, spaces, monkeypatch):
    monkeypatch.setenv("SPACES_ZERO_GPU", "true")
    with imported("handler", model, spaces=spaces) as module:
        yield module


def test_on_zero_gpu_the_model_runs_only_in_the_worker(on_zero_gpu, model, spaces):
    assert "empty" in next(compare(on_zero_gpu, ""))["problem"]
    assert spaces.processes == []  # a refusal costs no quota
    *_, last = compare(on_zero_gpu, "日本語")
    assert ("Equal" in last["figures"], ">語<" in last["rounds"]) == (True, True)
    assert (spaces.durations, len(spaces.processes), model.calls) == ([60], 1, 0)


def test_on_zero_gpu_a_slow_comparison_stops_before_it_is_killed(on_zero_gpu, model, spaces):
    zero_gpu = sys.modules["zero_gpu"]
    assert spaces.durations[0] >= zero_gpu.RUN_SECONDS + 10
    model.seconds["plain"], zero_gpu.RUN_SECONDS, spaces.durations = 0.1, 0.6, [5]
    *_, last = compare(on_zero_gpu, ENDLESS)
    assert last["status"] == "Stopped, because the GPU time ran out. Try again, or lower “New tokens”."
    assert ">x<" in last["plain"]


def test_on_zero_gpu_stop_gives_the_gpu_back(on_zero_gpu, model, spaces):
    model.seconds["plain"] = 0.1
    updates = compare(on_zero_gpu, ENDLESS, visitor := on_zero_gpu.Visitor())
    until(updates, "is writing")
    visitor.stop_up_to(1)
    assert [update["status"] for update in updates] == ["Stopped."]
    assert not spaces.processes[0].is_alive()


def test_on_zero_gpu_its_refusal_reaches_the_visitor(on_zero_gpu, spaces):
    spaces.refusal, updates = "Your quota is used up.", compare(on_zero_gpu, "a")
    until(updates, "could not be finished")
    with pytest.raises(RuntimeError, match="Your quota is used up"):
        next(updates)

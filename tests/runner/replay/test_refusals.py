"""Wherever a graph cannot be had, the call runs eagerly, gives the same text, and says why in one line."""

import time
from types import SimpleNamespace

import accelerate
import pytest
import torch

from hf_specgen import load_drafter
from hf_specgen.drafters.dflash.steps import DFlashSteps
from hf_specgen.hf import generate_call
from hf_specgen.runner import ModelRunner, graphs
from hf_specgen.utils import cuda_graphs

from ...support import stand_in as fake
from ...support.oracle import blurred
from ...support.tiny import random_prompts, tiny_model
from .test_rounds import SAMPLED, SMALL, check, drafter_for


def check_refusal(model, drafter, caplog, reason, **options):
    for _ in range(2):
        check(model, drafter, **options)
    assert drafter.stats.accepted > 0
    assert [reason in message for message in caplog.messages] == [True]


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def skip_a_step(graph, replay=fake.Graph.replay):
    graph.steps = graph.steps[:-1]  # the logits are never copied out
    replay(graph)


FAULTS = {
    "recording failed (invalid stream)": ("capture_begin", raising(RuntimeError("invalid stream"))),
    "too little memory": ("capture_begin", raising(torch.OutOfMemoryError())),
    "a replay gave other": ("replay", skip_a_step),
    "times as long": ("replay", lambda graph, replay=fake.Graph.replay: (replay(graph), time.sleep(1))),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_graph_that_fails_its_check(stand_in, monkeypatch, caplog, reason):
    model = tiny_model(**SMALL)
    drafter = load_drafter(model, budget=6)
    with monkeypatch.context() as patch:
        patch.setattr(fake.Graph, *FAULTS[reason])
        patch.setattr(graphs, "SLOWER", 1.25)
        check_refusal(model, drafter, caplog, reason, **SAMPLED)
    assert ModelRunner.of(model).graph_count == 0
    drafter.release()
    check(model, drafter)
    assert ModelRunner.of(model).graph_count > 0


def test_a_failure_while_passes_are_timed(stand_in, monkeypatch, caplog):
    monkeypatch.setattr(fake.Graph, *FAULTS["too little memory"])
    model = tiny_model(num_hidden_layers=1, intermediate_size=48)
    check(model, load_drafter(model))
    assert len(caplog.messages) == 1


def test_experts_that_are_chosen_on_the_host(stand_in, caplog):
    model = tiny_model("mixtral", **SMALL)
    model.set_experts_implementation("eager")
    check_refusal(model, load_drafter(model, budget=6), caplog, "reads values on the host")
    assert stand_in.counts["recordings"] == 0  # it was found before a recording could fail


@pytest.mark.filterwarnings("ignore:You are calling .generate")
def test_offloaded_weights(stand_in, caplog):
    model = accelerate.cpu_offload(tiny_model(**SMALL), torch.device("cpu"))
    check_refusal(model, load_drafter(model, budget=6), caplog, "offloaded")


def test_a_hook_sees_every_pass(stand_in, caplog):
    model, passes = tiny_model(**SMALL), []
    drafter = load_drafter(model, budget=6)
    with model.register_forward_hook(lambda *_: passes.append(1)):
        check_refusal(model, drafter, caplog, "would not call the hook")
    assert len(passes) == 2 * 16 + drafter.stats.passes
    check(model, drafter)
    assert stand_in.counts["replays"] > 0


def test_a_model_that_takes_no_flat_passes(stand_in, caplog):
    model = tiny_model(**SMALL)
    options = {"output_hidden_states": True}
    check_refusal(model, load_drafter(model, budget=6), caplog, "cannot take flat passes", **options)


def test_a_drafter_that_cannot_be_recorded_drafts_on_the_host_for_a_replayed_target(stand_in, monkeypatch, caplog):
    read, model = DFlashSteps.read, tiny_model(**SMALL)
    monkeypatch.setattr(DFlashSteps, "read", lambda steps, inputs: (inputs["rows"][0].item(), read(steps, inputs))[1])
    drafter = drafter_for("dflash", model, budget=40)
    check_refusal(model, drafter, caplog, "DFlashDrafter runs without CUDA graphs")
    assert stand_in.counts["replays"] >= drafter.stats.passes - 3


def test_a_draft_model_with_a_hook_drafts_on_the_host(stand_in, caplog):
    model = tiny_model(**SMALL)
    draft = blurred(model)
    draft.register_forward_hook(lambda *_: None)
    check_refusal(model, load_drafter(model, draft, budget=6), caplog, "would not call the hook")
    assert stand_in.counts["replays"] > 0


def test_they_can_be_switched_off(stand_in, caplog):
    model = tiny_model(**SMALL)
    check(model, load_drafter(model, budget=6, graphs=False))
    assert not stand_in.counts
    assert not caplog.messages
    with pytest.raises(ValueError, match="`graphs` must be True or False"):
        load_drafter(model, graphs="no")


def test_a_static_cache_replays_where_transformers_would_compile(stand_in, monkeypatch):
    monkeypatch.setattr(generate_call, "compile_options", lambda _: {"backend": raising(AssertionError())})
    model = tiny_model(**SMALL)
    stats = check(model, load_drafter(model, budget=6), cache_implementation="static")
    assert stand_in.counts["replays"] >= stats.passes - 1


def test_auto_prefers_retrieval_to_a_copy_that_would_run_eagerly(stand_in):
    model = tiny_model(**SMALL)
    drafter = load_drafter(model, "auto", budget=4)
    assert type(drafter).__name__ == "RetrievalDrafter"
    assert model.generate(**random_prompts(), max_new_tokens=3, assistant_model=drafter).shape == (1, 15)


def test_no_memory_for_the_noise(stand_in, monkeypatch, caplog):
    model = tiny_model(**SMALL)
    drafter = load_drafter(model, budget=6)
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(**vars(torch) | {"ones": raising(torch.OutOfMemoryError())}))
    check_refusal(model, drafter, caplog, "too little memory", **SAMPLED)


def test_a_recording_that_runs_out_of_memory_keeps_no_graph(stand_in):
    kept = len(cuda_graphs._failed)
    with pytest.raises(torch.OutOfMemoryError):
        cuda_graphs.Recorder(torch.device("cpu")).record(raising(torch.OutOfMemoryError()))
    assert (len(cuda_graphs._failed), stand_in.capturing) == (kept, None)


def test_a_weight_that_is_replaced_during_a_call_is_not_read_after_it_is_freed(stand_in):
    model = tiny_model(**SMALL)

    def replace_the_head(ids, _scores):
        if ids.shape[1] == 16:
            model.lm_head.weight.data = model.lm_head.weight.data.clone()
        return torch.zeros(len(ids), dtype=torch.bool)

    check(model, load_drafter(model, budget=4), stopping_criteria=[replace_the_head])
    assert stand_in.counts["replays"] > 3

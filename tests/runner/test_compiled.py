"""A compiled pass must be compiled a few times, and then never again."""

import pytest
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.hf import generate_call
from hf_specgen.runner import static_batch

from ..support.oracle import DRAFTERS, Oracle
from ..support.scripted import ScriptedDrafter
from ..support.tiny import random_prompts, tiny_model


@pytest.fixture
def graphs():
    """A backend of `torch.compile` that lists what it is given, and counts the runs."""

    class Graphs(list):
        runs = 0

    def backend(graph, _inputs, **_):  # no method, since `generate` makes a deep copy of its settings
        graphs.append(graph)
        return lambda *inputs: setattr(graphs, "runs", graphs.runs + 1) or graph(*inputs)

    graphs = Graphs()
    graphs.backend = backend
    torch.compiler.reset()
    yield graphs
    torch.compiler.reset()


@pytest.fixture
def uncompiled(monkeypatch):
    """Fixed shapes, without the time that compiling takes."""
    monkeypatch.setattr(generate_call, "compile_options", lambda _: {"disable": True})
    monkeypatch.setattr(static_batch, "COLUMN_STEP", 8)
    monkeypatch.setattr(static_batch, "EXPECTED_TOKENS", -56)  # so that the buffers have to grow
    reserved, reserve = [], static_batch.StaticBatch._reserve
    monkeypatch.setattr(static_batch.StaticBatch, "_reserve", lambda *own: reserved.append(own[1]) or reserve(*own))
    return reserved


def test_a_static_cache_compiles_one_graph_for_each_width(graphs):
    model, config = tiny_model(num_hidden_layers=1), transformers.CompileConfig(True, False, graphs.backend, None)
    config._compile_all_devices = True
    expected = [model.generate(**random_prompts([length]), max_new_tokens=60) for length in (12, 19)]
    options = {"max_new_tokens": 60, "cache_implementation": "static", "return_dict_in_generate": True}
    model.generation_config.compile_config = config
    drafter, passes, widths = load_drafter(model, budget=7), 0, set()
    for plain in expected * 2:
        output = model.generate(**random_prompts([plain.shape[1] - 60]), **options, assistant_model=drafter)
        assert torch.equal(output.sequences, plain)
        passes += output.speculation.passes - 1
        widths |= {len(one.trees[0]) for one in output.speculation.rounds[1:]}
    assert drafter.stats.accepted > 20
    assert graphs.runs == passes  # each pass is one whole graph
    assert len(graphs) == len({min(fixed for fixed in (1, 4, 8) if fixed >= width) for width in widths})


def test_hidden_states_are_tapped_from_a_compiled_pass(graphs):
    model, config = tiny_model(num_hidden_layers=3), transformers.CompileConfig(True, None, graphs.backend, None)
    config._compile_all_devices = True
    options = {**random_prompts(), "max_new_tokens": 20, "return_dict_in_generate": True}
    drafter = DRAFTERS["dflash"](model, model.generate(**options).sequences[:, 12:].tolist())
    expected = model.generate(**options, assistant_model=drafter).speculation.rounds
    drafter.reset()
    output = model.generate(**options, assistant_model=drafter, cache_implementation="static", compile_config=config)
    assert [one.trees[0].tokens for one in output.speculation.rounds] == [one.trees[0].tokens for one in expected]
    assert graphs.runs == len(expected) - 1


def test_a_forward_that_the_user_compiled_is_not_compiled_again(graphs):
    model, batch = tiny_model(num_hidden_layers=1), random_prompts([12, 7])
    expected = model.generate(**batch, max_new_tokens=50)
    model.forward = torch.compile(model.forward, backend=graphs.backend)
    drafter, counts = ScriptedDrafter(model, expected[:, 12:].tolist()), []
    model.register_forward_hook(lambda *_: counts.append(len(graphs)))
    output = model.generate(**batch, max_new_tokens=50, assistant_model=drafter, return_dict_in_generate=True)
    assert torch.equal(output.sequences, expected)
    rounds = [len(one.trees) for one in output.speculation.rounds]
    with_both_rows = counts[-len(rounds) :][1 : rounds.count(2)]
    assert len(with_both_rows) > 8
    assert with_both_rows[-1] <= 3  # for the prompt, for one node, and for any other width


@pytest.mark.parametrize("name", [name for name in DRAFTERS if name != "echo-path"])
def test_fixed_shapes_serve_every_drafter(uncompiled, name):
    model, batch = tiny_model(), random_prompts([12, 5, 9])
    end = model.generate(**batch, max_new_tokens=9)[1, -1].item()
    Oracle(name).check(model, batch, eos_token_id=end)
    assert len(set(uncompiled)) > 2


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gemma2", "mistral"])
def test_fixed_shapes_with_sliding_windows(uncompiled, kind, cache):
    Oracle("scripted").check(tiny_model(kind), random_prompts([15, 4]), cache_implementation=cache)
    assert uncompiled


@pytest.mark.gpu
def test_the_compilers_cuda_graphs():
    model, prompt = tiny_model().cuda(), {name: value.cuda() for name, value in random_prompts().items()}
    expected, drafter = model.generate(**prompt, max_new_tokens=40), load_drafter(model, budget=8, graphs=False)
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(3):
        found = model.generate(**prompt, max_new_tokens=40, cache_implementation="static", assistant_model=drafter)
        assert torch.equal(found, expected)
    assert drafter.stats.accepted > 0
    assert counters["stats"]["unique_graphs"] > 0 == counters["inductor"]["cudagraph_skips"]

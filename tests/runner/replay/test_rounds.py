"""What a round asks of the host, and when graphs are recorded."""

import gc
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import peft
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hf_specgen import load_drafter
from hf_specgen.core import fixed_layout
from hf_specgen.engine import Engine
from hf_specgen.runner import ModelRunner, graphs
from hf_specgen.runner.replay import batch as replay_batch
from hf_specgen.runner.replay.round import DeviceRound

from ...support.networks import network_drafter
from ...support.oracle import assert_same_output, blurred
from ...support.scripted import ScriptedDrafter
from ...support.stand_in import READS, operators_for_32_layers, standing_in
from ...support.tiny import random_prompts, tiny_model

SAMPLED = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
MULTI_DRAFT = {**SAMPLED, "verifier": "multi-draft"}
SMALL = {"num_hidden_layers": 2}
FOR_TRITON = {"head_dim": 64, "num_attention_heads": 1, "num_key_value_heads": 1}


def drafter_for(name, model, budget=16):
    if name in ("retrieval", "model"):
        return load_drafter(model, blurred(model) if name == "model" else name, budget=min(budget, 6))
    return network_drafter(name, model, taps=[1], budget=budget)


def check(model, drafter, lengths=(12,), seed=0, **options):
    options = {**random_prompts(lengths, seed), "max_new_tokens": 16, "return_dict_in_generate": True, **options}
    torch.manual_seed(seed)
    plain, state = model.generate(**options), torch.get_rng_state()
    torch.manual_seed(seed)
    output = model.generate(**options, assistant_model=drafter)
    assert_same_output(output, plain, caches=len(lengths) == 1)
    assert torch.equal(torch.get_rng_state(), state)
    return output.speculation


class Reads(TorchFunctionMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        # A generator's state is bytes, and lies on the host even for a GPU.
        self.counts["reads"] += function.__name__ in READS and args[0].dtype != torch.uint8
        return function(*args, **(kwargs or {}))


class Launches(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        if not operator.is_view or operator is torch.ops.aten.lift_fresh.default:
            self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("retrieval", {}),
        ("retrieval", SAMPLED),
        ("dflash", {}),
        ("dflash", SAMPLED),
        ("dels", {}),
        ("eagle3", {}),
        ("model", {}),
        ("model", MULTI_DRAFT),
    ],
)
def test_a_round_has_one_upload_one_replay_one_download_and_one_wait(stand_in, monkeypatch, name, options):
    model, marks, step, counts = tiny_model(**SMALL), [], Engine.step, stand_in.counts
    drafter = drafter_for(name, model)

    def call():
        torch.manual_seed(0)
        drafter.reset()
        return model.generate(**random_prompts(), max_new_tokens=24, assistant_model=drafter, **options)

    first = call()
    counts.clear()
    monkeypatch.setattr(Engine, "step", lambda engine: marks.append(Counter(counts)) or step(engine))
    with Reads(counts), Launches(counts):
        second = call()
    assert torch.equal(first, second)
    assert drafter.stats.accepted > 0
    assert counts["recordings"] == 0
    rounds = [after - before for before, after in pairwise(marks[2:])]  # the first two read the prompt
    assert len(rounds) > 3
    for one in rounds:
        assert (one.pop("replays"), one.pop("waits"), one.pop("copy_"), one.pop("reads", 0)) == (1, 1, 2, 0)
        # What is left is noise, and a network's copy of the target's states.
        assert set(one) <= {"exponential_"} | (set() if name in ("retrieval", "model") else {"clone", "stack", "cat"})


@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_one_graph_serves_prompts_of_any_length_in_any_mode(stand_in, options):
    model = tiny_model(**SMALL)
    drafter = load_drafter(model, budget=4)
    with torch.inference_mode():
        check(model, drafter, **options)
    recorded = stand_in.counts["recordings"]
    assert 0 < recorded <= 2  # four nodes, and one
    for seed, length in enumerate([3, 140, 300, 12]):
        check(
            model,
            drafter,
            [length],
            seed,
            **options | ({"temperature": 0.5 + seed, "top_k": 5 + seed} if options else {}),
        )
    assert stand_in.counts["recordings"] <= 2
    assert drafter.stats.accepted > 0


def test_without_our_attention_a_long_context_gets_a_larger_mask(stand_in):
    model = tiny_model(**SMALL, max_position_embeddings=2048)
    check(model, load_drafter(model, budget=1), [505])
    assert stand_in.counts["recordings"] == 2


@pytest.mark.parametrize("name", ["scripted", "dflash", "eagle3"])
@pytest.mark.slow
def test_with_our_kernels_no_context_needs_another_graph(monkeypatch, name):
    pytest.importorskip("triton")
    monkeypatch.setattr(fixed_layout, "LEAST_MASKED_SLOTS", 1)  # a mask would now be too small for the longer prompt
    with standing_in(triton=True) as stand_in:
        model = tiny_model(num_hidden_layers=1, **FOR_TRITON)
        drafter = None if name == "scripted" else network_drafter(name, model, taps=[1], budget=4, head_dim=64)
        for seed, lengths in enumerate([[5], [70], [7, 3, 5]][: 2 if drafter else 3]):
            texts = model.generate(**random_prompts(lengths, seed), max_new_tokens=6)[:, -6:].tolist()
            stats = check(model, drafter or ScriptedDrafter(model, texts, budget=4), lengths, seed, max_new_tokens=6)
            assert stats.accepted > 0 or drafter
            assert stand_in.counts["recordings"] <= 2 or len(lengths) > 1
        assert not ModelRunner.of(model).refusals.reasons
        used = {name for graph in stand_in.operators for name in graph}
        assert used >= {f"triton.{name}" for name in ("attend", "merge", "rms_norm", "gated", "rotate_and_store")}
        assert not [name for name in used if "scaled_dot_product" in name]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, SAMPLED])
def test_a_round_of_32_layers_has_at_most_550_operators(options):
    pytest.importorskip("triton")
    assert 32 * 15 < operators_for_32_layers(**options) <= 550


def test_graphs_follow_the_weights(stand_in):
    model = tiny_model(**SMALL)
    drafter, weight = load_drafter(model, budget=1), model.model.layers[0].mlp.up_proj.weight

    def recordings():
        stand_in.counts.clear()
        check(model, drafter, max_new_tokens=6)
        assert ModelRunner.of(model).graph_count == 1
        return stand_in.counts["recordings"]

    assert (recordings(), recordings()) == (1, 0)
    weight.data *= -1
    assert recordings() == 0
    old, weight.data = weight.data, -weight.data
    assert recordings() == 1
    assert old.data_ptr() != weight.data_ptr()
    model.model.layers[1].self_attn.scaling *= 3
    assert recordings() == 1
    model.double()
    assert recordings() == 1
    drafter.release()
    assert (ModelRunner.of(model).graph_count, ModelRunner.of(model).kept_bytes) == (0, 0)
    assert recordings() == 1


def test_graphs_follow_adapters(stand_in):
    config = peft.LoraConfig(target_modules=["v_proj", "up_proj"], init_lora_weights=False, lora_alpha=64)
    model = peft.get_peft_model(tiny_model(**SMALL), config).eval()
    drafter = load_drafter(model, budget=1)
    check(model, drafter)
    with model.disable_adapter():
        check(model, drafter)
    check(model, drafter)
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.scale_layer(-1)
    check(model, drafter)
    assert stand_in.counts["replays"] > 4 * 15


@pytest.mark.parametrize("name", ["dflash", "model"])
def test_graphs_follow_the_drafters_weights(stand_in, name):
    model = tiny_model(**SMALL)
    drafter = drafter_for(name, model)
    before = check(model, drafter, max_new_tokens=4).rounds[1].trees[0].tokens
    for weight in (drafter.draft_model if name == "model" else drafter.modules.network).parameters():
        weight.data = weight.data.flip(0)
    assert check(model, drafter, max_new_tokens=4).rounds[1].trees[0].tokens != before


@pytest.mark.parametrize("name", ["retrieval", "eagle3"])
def test_the_pools_may_grow_during_a_call(stand_in, monkeypatch, name):
    monkeypatch.setattr(replay_batch, "MEMORY_SHARE", 0)
    monkeypatch.setattr("hf_specgen.runner.kv_pool.SPARE_SLOTS", 8)
    model = tiny_model(**SMALL)
    check(model, drafter_for(name, model, 4), [6, 3], max_new_tokens=30)
    assert stand_in.counts["recordings"] > ModelRunner.of(model).graph_count > 0


def test_the_least_recently_used_graph_is_dropped(stand_in, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    model = tiny_model(**SMALL)
    for rows in (1, 2, 3, 1):
        check(model, load_drafter(model, budget=1), [4] * rows, max_new_tokens=3)
    assert (stand_in.counts["recordings"], ModelRunner.of(model).graph_count) == (4, 2)


def test_graphs_keep_neither_the_model_nor_its_weights_alive(stand_in):
    model = tiny_model(**SMALL)
    check(model, load_drafter(model, budget=4))
    alive = [weakref.ref(one) for one in (model, model.lm_head.weight, ModelRunner.of(model)._kept._idle[0].graphs)]
    del model
    gc.collect()
    assert [one() for one in alive] == [None] * 3


def test_threads_record_and_replay_at_the_same_time(stand_in):
    model, prompts = tiny_model(**SMALL), [random_prompts([5 + seed], seed) for seed in range(3)] * 2
    drafter = network_drafter("dflash", model, taps=[1], budget=16)

    def run(prompt, helper=drafter):
        return model.generate(**prompt, max_new_tokens=10, assistant_model=helper).tolist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(run, prompts)) == [run(prompt, None) for prompt in prompts]
    assert not ModelRunner.of(model).refusals.reasons
    assert drafter.stats.accepted > 0


@pytest.mark.parametrize(("name", "options"), [("dels", SAMPLED), ("eagle3", {}), ("model", MULTI_DRAFT)])
def test_every_tensor_of_a_round_is_made_on_the_models_device(stand_in, monkeypatch, name, options):
    """Here the CPU plays the GPU, and a tensor that is made without a device goes to the meta device."""
    run = DeviceRound.__call__

    def elsewhere(self, inputs):
        with torch.device("meta"):
            return run(self, inputs)

    monkeypatch.setattr(DeviceRound, "__call__", elsewhere)
    model = tiny_model("mistral", **SMALL)
    model.generate(**random_prompts([6, 4, 5]), max_new_tokens=3, assistant_model=drafter_for(name, model), **options)
    assert stand_in.counts["recordings"] > 0
    assert not ModelRunner.of(model).refusals.reasons

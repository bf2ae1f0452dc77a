import copy
import itertools
import math
from pathlib import Path

import accelerate
import pytest
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.core.draft_budget import DraftBudget
from hf_specgen.drafters.network import drafter as network_module
from hf_specgen.drafters.network.gate import NetworkGate
from hf_specgen.engine.scheduler import Scheduler
from hf_specgen.networks.dflash import Blocks
from hf_specgen.networks.shared_embeddings import share_embeddings

from ..checkpoints.published.reference import offers
from ..support.networks import Tips, network_drafter, random_dflash
from ..support.releases import CACHE
from ..support.tiny import random_prompts, tiny_model

METHODS = ["dflash", "dels", "dflash2", "dspark", "eagle3", "specblock", "hspec", "flexdraft"]
VERSION_1 = Path(__file__).parents[1] / "checkpoints" / "version_1"


def speculation(model, drafter, inputs=None, max_new_tokens=12):
    options = {"max_new_tokens": max_new_tokens, "return_dict_in_generate": True}
    return model.generate(**(inputs or random_prompts()), assistant_model=drafter, **options).speculation


def trees(stats, row=0):
    return [one.trees[row].tokens for one in stats.rounds if row in one.trees]


def test_the_tree_holds_the_heaviest_prefixes(llama):
    drafter = network_drafter("dflash", llama, tokens=[4, 9, 17, 30, 51], budget=40)
    ids, found = offers(llama, network_drafter("dflash", llama, tokens=[4, 9, 17, 30, 51], budget=9, shape="chain"))[0]
    slots = [found[path] for path in sorted(found, key=len)]
    paths = [path for depth in range(1, 5) for path in itertools.product(*slots[:depth])]
    paths.sort(key=lambda path: -math.prod(slot[token] for slot, token in zip(slots, path, strict=False)))
    tree = speculation(llama, drafter).rounds[1].trees[0]
    assert tree.tokens[0] == ids[0, -1]
    assert tree.texts_after(())[1:] == paths[:39]


def test_blocks_side_by_side_equal_one_pass_each_and_see_nothing_from_their_anchor_on(llama):
    network, shared = random_dflash(windows=[3, None]), share_embeddings(llama)
    features, tokens = torch.randn(10, 128, generator=torch.Generator().manual_seed(0)), torch.arange(10, 20)

    def blocks(length, anchors):
        return Blocks(network.read(features[:length], 0), 0, torch.tensor(anchors), tokens[anchors])

    alone = torch.cat([network([blocks(anchor, [anchor])], shared) for anchor in (7, 1, 4, 9)])
    torch.testing.assert_close(network([blocks(10, [7, 1, 4]), blocks(9, [9])], shared), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_row_of_a_batch_is_drafted_as_if_alone(llama, method, monkeypatch):
    batch, drafter = random_prompts([12, 5]), network_drafter(method, llama, budget=30)
    together = speculation(llama, drafter, batch)
    monkeypatch.setattr(network_module, "READ_TOGETHER", 2)
    monkeypatch.setattr("hf_specgen.drafters.specblock.drafter.READ_TOGETHER", 2)
    monkeypatch.setattr("hf_specgen.drafters.specblock.drafter.BACKLOG", 2)
    alone = speculation(llama, drafter, {"input_ids": batch["input_ids"][1:, -5:]})
    assert trees(together, 1) == trees(alone)


@pytest.mark.parametrize("method", METHODS)
def test_drafts_after_plain_rounds_are_those_of_a_fresh_start(llama, method, monkeypatch):
    drafter = network_drafter(method, llama, budget=8)
    budgets, rounds = Scheduler.budgets, itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "budgets", lambda *own: budgets(*own) if next(rounds) >= 40 else [None])
        late = speculation(llama, drafter, max_new_tokens=52)
    text = llama.generate(**random_prompts(), max_new_tokens=40)
    assert (
        trees(late)[41]
        == trees(speculation(llama, drafter, {"input_ids": text, "attention_mask": torch.ones_like(text)}))[1]
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_merged_retrieval_copies_what_the_network_cannot(llama, method):
    merged, alone = (network_drafter(method, llama, budget=12, retrieval=on) for on in (True, False))
    for _ in range(2):
        passes = [speculation(llama, drafter, max_new_tokens=40).passes for drafter in (merged, alone)]
    assert passes[0] < passes[1] / 2
    merged.reset()
    assert speculation(llama, merged, max_new_tokens=40).passes > 2 * passes[0]


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_drafter_drafts_the_same(llama, tmp_path, method):
    drafter = network_drafter(method, llama, list(range(4, 60)), budget=8, retrieval=True)
    speculation(llama, drafter)
    drafter.save_pretrained(tmp_path)
    assert speculation(llama, load_drafter(llama, tmp_path, budget=8)).accepted > 5
    bare = network_drafter(method, llama, list(range(4, 60)), budget=8)
    loaded = load_drafter(llama, tmp_path, budget=8, retrieval=False)
    assert trees(speculation(llama, loaded)) == trees(speculation(llama, bare))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.slow
def test_the_network_follows_a_cast_of_the_model(method, dtype):
    model = tiny_model()
    drafter = network_drafter(method, model, budget=8)
    expected = trees(speculation(model, drafter))[1]
    assert len(set(trees(speculation(model.to(dtype), drafter))[1]) & set(expected)) >= len(set(expected)) - 2


@pytest.mark.parametrize("method", METHODS)
def test_a_measured_budget_gives_up_on_useless_drafts(llama, method):
    stats = speculation(llama, network_drafter(method, llama, [0, 1]), max_new_tokens=200)
    assert sum(len(tree) > 1 for tree in trees(stats)) < 100


def test_the_local_head_runs_once_for_each_depth_of_a_batch(llama, monkeypatch):
    drafter, steps = network_drafter("dels", llama, budget=32), []
    step = drafter.fusion.step
    monkeypatch.setattr(
        drafter.fusion, "step", lambda tokens, states: (steps.append(len(tokens)), step(tokens, states))[1]
    )
    output = llama.generate(
        **random_prompts([6, 9]), max_new_tokens=9, assistant_model=drafter, return_dict_in_generate=True
    )
    assert max(steps) > 16
    assert len(steps) <= (drafter.max_depth - 1) * (output.speculation.passes - 1)


def test_the_gate_opens_only_where_the_network_has_gained_more_than_its_time():
    gate, budget = NetworkGate(), DraftBudget([0.1], 4, tokens_per_second=100)
    for _ in range(200):
        gate.learn(0.1, gained=1, seconds=0.003)
        gate.learn(0.5, gained=0, seconds=0.003)
        gate.learn(0.95, gained=0, seconds=0.003)
    assert [gate.is_open(confidence, budget) for confidence in (0.1, 0.5, 0.95)] == [True, False, False]
    assert any(gate.is_open(0.5, budget) for _ in range(600))  # it is tried again


def test_a_merged_network_rests_while_its_gate_is_shut_and_learns_its_gain_while_it_is_open(llama, monkeypatch):
    prompt, learned = random_prompts([9]), []
    plain = llama.generate(**prompt, max_new_tokens=24)
    drafter = network_drafter("dflash", llama, retrieval=True)
    monkeypatch.setattr(drafter.gate, "learn", lambda *given: learned.append(given))
    monkeypatch.setattr(drafter.gate, "is_open", lambda *_: False)
    assert torch.equal(llama.generate(**prompt, max_new_tokens=24, assistant_model=drafter), plain)
    assert not learned
    drafter = network_drafter("dflash", llama, retrieval=True, budget=8)
    monkeypatch.setattr(drafter.gate, "learn", lambda *given: learned.append(given))
    drafter.begin = Tips(drafter, [plain[0, 9:].tolist()])
    llama.generate(**prompt, max_new_tokens=24, assistant_model=drafter)
    assert sum(gained for _, gained, _ in learned) >= 12  # the tips, which retrieval cannot know
    assert all(seconds > 0 for _, _, seconds in learned)


def test_hooks_on_the_embedding_and_head_do_not_fire_for_drafts():
    model, calls = tiny_model(), []
    drafter = network_drafter("dels", model, budget=8)
    speculation(model, drafter)
    for module in (model.lm_head, model.get_input_embeddings()):
        module.register_forward_hook(lambda *_: calls.append(1))
    assert speculation(model, drafter).passes * 2 == len(calls)


def test_offloaded_weights_are_shared_too(tmp_path):
    model = tiny_model()
    expected = trees(speculation(model, network_drafter("dels", model, budget=8)))
    model = accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "disk"}, offload_dir=tmp_path)
    assert trees(speculation(model, network_drafter("dels", model, budget=8))) == expected


def test_loading_takes_no_random_numbers(llama, tmp_path):
    network_drafter("dels", llama).save_pretrained(tmp_path)
    state = torch.get_rng_state()
    speculation(llama, load_drafter(llama, tmp_path, budget=4))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("method", "options", "words"),
    [
        ("eagle3", {"local_head": "x"}, "Unknown option 'local_head' for an EAGLE-3"),
        ("dflash", {"retrieval": "yes"}, "True or False"),
        ("dflash", {"capacity": 10}, "pass `retrieval=True`"),
        ("eagle3", {"capacity": 1, "retrieval": True}, "at least 2"),
        ("dspark", {"local_head": "x"}, "a head of its own"),
        ("dflash", {"exit_layer": 2}, "Unknown option 'exit_layer'"),
        ("dflash", {"local_head": VERSION_1 / "retrieval"}, "was made for"),
    ],
)
def test_bad_options(llama, tmp_path, method, options, words):
    network_drafter(method, llama).save_pretrained(tmp_path)
    with pytest.raises((TypeError, ValueError), match=words):
        load_drafter(llama, tmp_path, budget=4, **options)


def test_a_model_without_such_hidden_states_is_refused(tmp_path):
    model = tiny_model("gemma3n_text", auto=transformers.AutoModelForCausalLM)
    network_drafter("dflash", model).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="does not return the hidden states"):
        load_drafter(model, tmp_path, budget=4)


def test_a_slow_first_round_does_not_shut_the_gate():
    gate = NetworkGate()
    for seconds in (5.0, 0.003, 0.003):
        gate.learn(0.1, gained=1, seconds=seconds)
        assert gate.is_open(0.1, DraftBudget([0.1], 4, tokens_per_second=100))


def second_turn(model, drafter, inputs, with_cache, **first_options):
    options = {"max_new_tokens": 9, "return_dict_in_generate": True, "assistant_model": drafter}
    first = model.generate(**inputs, **options, **first_options)
    ids = torch.cat([first.sequences, torch.tensor([[7, 8]] * len(first.sequences))], dim=1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
    cache = {CACHE: copy.deepcopy(first[CACHE])} if with_cache else {}
    return model.generate(ids, attention_mask=mask, **cache, **options).speculation


@pytest.mark.parametrize("method", ["dflash", "eagle3", "specblock"])
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.slow
def test_a_call_that_goes_on_from_our_cache_is_drafted_with_all_its_context(llama, method, replayed, request):
    if replayed:
        request.getfixturevalue("stand_in")
    inputs = random_prompts([12, 5])
    fresh, reused, blind = (
        second_turn(llama, network_drafter(method, llama, budget=12, remember=remember), inputs, with_cache)
        for with_cache, remember in ((False, True), (True, True), (True, False))
    )
    for row in range(2):
        assert trees(reused, row) == trees(fresh, row) != trees(blind, row)


def test_texts_are_kept_only_if_a_cache_can_come_back_and_until_release(llama):
    drafter, prompt = network_drafter("dflash", llama, budget=4), random_prompts()["input_ids"][0].tolist()
    llama.generate(**random_prompts(), max_new_tokens=4, assistant_model=drafter)
    assert drafter.earlier_texts.longest(prompt)[1] == 0
    speculation(llama, drafter)
    assert drafter.earlier_texts.longest(prompt)[1] == 12
    assert copy.deepcopy(drafter).earlier_texts.longest(prompt)[1] == 0
    drafter.release()
    assert drafter.earlier_texts.longest(prompt)[1] == 0


def test_a_prefix_from_the_prefix_cache_is_context_too(llama):
    start = random_prompts([40])["input_ids"][0].tolist()
    offered = []
    for prompts in ([[*start, 5], [*start, 6, 7]], [[*start, 6, 7]]):
        drafter, found = network_drafter("dflash", llama, budget=8), {}
        draft = drafter.next_logits

        def note(paths, draft=draft, found=found):
            outputs = draft(paths)
            for state, output in outputs.items():
                found.setdefault(tuple(state.request.prompt), output.target_logits())
            return outputs

        drafter.next_logits = note
        llama.generate_batch(prompts, assistant_model=drafter, max_new_tokens=4)
        offered.append(found[(*start, 6, 7)])
    torch.testing.assert_close(*offered, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_a_batch_runs_the_network_as_often_as_one_row_does(llama, method, monkeypatch):
    def calls(rows):
        drafter, counted = network_drafter(method, llama, budget=8, kernels=False), []
        for name in ("keys_values", "step", "rescore", "_draft_blocks", "_add_blocks"):
            if (own := getattr(drafter, name, None)) is not None:
                monkeypatch.setattr(drafter, name, lambda *given, own=own: counted.append(1) or own(*given))
        speculation(llama, drafter, {name: one.repeat(rows, 1) for name, one in random_prompts().items()}, 16)
        return len(counted)

    assert calls(4) == calls(1) > 10


@pytest.mark.parametrize("source", ["dflash", "eagle3", "self", "auto", "a draft model"])
def test_capacity_bounds_the_tables_beside_any_drafter(llama, tmp_path, source):
    if source in METHODS:
        network_drafter(source, llama).save_pretrained(tmp_path)
    source = {"dflash": tmp_path, "eagle3": tmp_path, "a draft model": llama}.get(source, source)
    drafter = load_drafter(llama, source, budget=8, retrieval=True, capacity=10)
    speculation(llama, drafter, max_new_tokens=40)
    memory = drafter.learned[1] if hasattr(drafter, "learned") else drafter.memory
    tables = memory if hasattr(memory, "continuations") else memory.tables
    assert 0 < len(tables.continuations.entries()) <= 10

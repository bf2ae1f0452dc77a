"""Trees and independent rows on models with recurrent layers."""

import copy

import accelerate
import pytest
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.core.tree import Tree
from hf_specgen.hf.generate_call import prepare_own_call
from hf_specgen.runner import ModelRunner
from hf_specgen.runner.batch import Nodes
from hf_specgen.runner.hybrid import HybridBatch

from ..api.contract.test_models import branched
from ..support.oracle import Oracle, assert_same_cache, left_padding
from ..support.releases import CACHE, is_before
from ..support.scripted import ScriptedDrafter
from ..support.tiny import random_prompts, shared_model, tiny_model

pytestmark = pytest.mark.skipif(is_before("5.25"), reason="hybrids run plain")
HYBRIDS = ["qwen3_5_text", "qwen3_next", "lfm2", "bamba", "falcon_h1", "granitemoehybrid", "nemotron_h"]
RAGGED = random_prompts([14, 2, 7])


def qwen(**changes):
    """With grouped heads, and with decays that are slow enough for a state to matter."""
    model = tiny_model("qwen3_5_text", linear_num_value_heads=4, **changes)
    for name, weight in model.named_parameters():
        if "A_log" in name:
            weight.data -= 3
    return model


def a_tree(root, size=20):
    generator, tree = torch.Generator().manual_seed(size), Tree.root(root)
    for node in range(1, size):
        parent = int(torch.randint(max(node - 3, 0), node, (), generator=generator))
        tree.add(parent, int(torch.randint(4, 90, (), generator=generator)))
    return tree


@pytest.mark.parametrize("model_type", ["slow decay", *HYBRIDS])
@torch.no_grad()
def test_every_node_gets_the_logits_of_its_own_text(model_type):
    model = qwen() if model_type == "slow decay" else shared_model(model_type)
    batch, texts = ModelRunner.of(model).open_empty(), [list(range(5, 45)), [9, 8]]
    assert isinstance(batch, HybridBatch)
    keys = [batch.add(text, 100) for text in texts]
    batch.append({key: [] for key in keys})
    for _ in range(2):
        trees = {key: a_tree(texts[key][-1], 12 + key) for key in keys}
        # In two steps, as a draft model grows a tree.
        parts = [batch.run({key: Nodes(tree.first(5), range(5), 5) for key, tree in trees.items()})]
        parts += [batch.run({key: Nodes(tree, range(5, len(tree)), len(tree) - 5) for key, tree in trees.items()})]
        for key, tree in trees.items():
            logits = torch.cat([part.logits[part.rows[key]] for part in parts])
            for node in (0, 4, 7, len(tree) - 1):
                expected = model(torch.tensor([[*texts[key], *tree.path_to(node)]])).logits[0, -1]
                torch.testing.assert_close(logits[node], expected, atol=2e-4, rtol=1e-3)
        paths = {key: [0] for key in keys}
        for key, tree in trees.items():
            node = len(tree) - 1
            while node:
                paths[key].insert(1, node)
                node = tree.parents[node]
            texts[key] += [*tree.path_to(len(tree) - 1), 11]
        batch.commit(paths)
    batch.close()


def test_a_twin_drafts_trees_for_rows_that_advance_apart():
    output = Oracle("perfect-model").check(qwen(), RAGGED, max_new_tokens=40)
    stats = output.speculation
    assert branched(output)
    assert stats.in_step is None
    assert stats.tokens_per_row_pass > 2
    assert any(len({len(own) for own in one.tokens.values()}) > 1 for one in stats.rounds)


@pytest.mark.parametrize("name", ["self", "echo", "eagle3"])
def test_other_drafters(name):
    Oracle(name).check(qwen(), RAGGED)


def test_rows_that_end_early_and_prompts_in_chunks():
    model = qwen()
    end = int(model.generate(**RAGGED, max_new_tokens=6)[1, -1])
    Oracle("scripted").check(model, RAGGED, eos_token_id=end, prefill_chunk_size=2)


def test_a_row_that_ran_ahead_of_a_custom_criterion_is_taken_back():
    def after_nine(ids, _scores):
        return (torch.arange(len(ids)) * 2 + 20) <= ids.shape[1]

    Oracle("scripted").check(qwen(), RAGGED, stopping_criteria=[after_nine], eos_token_id=95)


def test_a_second_turn_goes_on_from_the_cache():
    model = qwen()
    first = model.generate(**RAGGED, max_new_tokens=5, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, torch.full((3, 2), 7)], dim=1)
    mask = torch.nn.functional.pad(RAGGED["attention_mask"], (0, 7), value=1)
    output = Oracle("scripted").check(
        model, lambda: {"input_ids": ids, "attention_mask": mask, CACHE: copy.deepcopy(first[CACHE])}
    )
    assert branched(output)


@pytest.mark.parametrize("lengths", [[9], [9, 4]])
def test_after_an_error_the_callers_cache_holds_a_start_of_the_text(lengths):
    model, inputs = qwen(), random_prompts(lengths)
    plain, cache = model.generate(**inputs, max_new_tokens=24), transformers.DynamicCache(config=model.config)

    class Failing:
        columns = 0

        def put(self, _tokens):
            if (columns := self.columns + 1) > 12:
                raise KeyboardInterrupt
            self.columns = columns

    drafter = ScriptedDrafter(model, plain[:, 9:].tolist())
    with pytest.raises(KeyboardInterrupt):
        model.generate(**inputs, **{CACHE: cache}, max_new_tokens=24, streamer=Failing(), assistant_model=drafter)
    length, mask = int(cache.get_seq_length()), inputs["attention_mask"]
    assert 9 <= length <= 21
    expected = model.generate(**inputs, max_new_tokens=length - 8, return_dict_in_generate=True)[CACHE]
    assert_same_cache(cache, expected, left_padding(mask))


def test_requests_share_passes_in_continuous_batching():
    model, prompts = qwen(), [list(range(5, 30)), [7], list(range(5, 40))]
    drafter = load_drafter(model, copy.deepcopy(model), budget=6)
    outputs = model.generate_batch(prompts, assistant_model=drafter, max_new_tokens=16)
    for prompt, output in zip(prompts, outputs.values(), strict=True):
        ids = torch.tensor([prompt])
        plain = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, eos_token_id=2)
        assert output.generated_tokens == plain[0, len(prompt) :].tolist()
    assert drafter.stats.tokens > 4 * drafter.stats.passes


def test_offloaded_layers(tmp_path):
    places = {"model.embed_tokens": "cpu", "model.layers": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    model = accelerate.dispatch_model(qwen(), {**places, "lm_head": "cpu"}, offload_dir=tmp_path)
    assert branched(Oracle("scripted").check(model, random_prompts()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_scan_that_we_lack_keeps_chains(dtype):
    runner = ModelRunner.of(model := tiny_model("jamba").to(dtype))
    assert not runner._passes_probe(HybridBatch, prepare_own_call(model, [[5, 6]]))
    assert ModelRunner.of(qwen().to(dtype)).supports(HybridBatch)


@pytest.mark.slow
def test_in_16_bits_a_seed_gives_one_text_whatever_the_trees():
    model, texts = qwen(head_dim=32).bfloat16(), []  # our attention kernel takes no smaller heads
    for budget in (1, 5, 16):
        drafter = load_drafter(model, "self", bits=8, budget=budget)
        torch.manual_seed(0)
        texts.append(model.generate(**random_prompts(), do_sample=True, max_new_tokens=60, assistant_model=drafter))
    assert drafter.stats.accepted > 20
    assert texts[0].tolist() == texts[1].tolist() == texts[2].tolist()

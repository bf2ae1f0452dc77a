import pytest
import torch

from hf_specgen.drafters.flexdraft.switch import ModeSwitch
from hf_specgen.runner import ModelRunner

from ..checkpoints.published.reference import assert_logits, draft_logits
from ..support.networks import Tips, network_drafter
from ..support.releases import CACHE
from ..support.tiny import random_prompts, tiny_model
from .test_network import speculation, trees

PROMPTS = random_prompts([40, 5, 9])


def drafter_for(model, mode, **options):
    """Its drafts are accepted, so that the groups after drafts are used."""
    drafter = network_drafter("flexdraft", model, mode=mode, **{"budget": 8, **options})
    drafter.begin = Tips(drafter, model.generate(**PROMPTS, max_new_tokens=30)[:, 40:].tolist())
    return drafter


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe", "gemma2"])
def test_the_parallel_mode_drafts_the_same_in_one_pass_a_round(model_type):
    model = tiny_model(model_type, **({"sliding_window": 64} if model_type == "gemma2" else {}))
    found = {mode: draft_logits(model, drafter_for(model, mode), PROMPTS, 12) for mode in ("parallel", "sequential")}
    assert_logits(*(torch.stack([logits for *_, logits in own]) for own in found.values()))
    parallel, sequential = (speculation(model, drafter_for(model, mode), PROMPTS) for mode in found)
    assert parallel.accepted == sequential.accepted > 12
    assert parallel.layer_passes == 4 * parallel.passes < sequential.layer_passes


def test_mask_rows_change_neither_the_logits_nor_the_cache(llama):
    options = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True, **PROMPTS}
    found, expected = (
        llama.generate(**options, assistant_model=drafter_for(llama, mode)) for mode in ("parallel", "sequential")
    )
    torch.testing.assert_close(found.logits, expected.logits, atol=1e-5, rtol=0)
    torch.testing.assert_close(found[CACHE].layers[-1].keys, expected[CACHE].layers[-1].keys, atol=1e-5, rtol=0)


def test_unlikely_nodes_are_pruned_but_one_draft_stays(llama):
    def sizes(threshold):
        return {
            len(tree)
            for tree in trees(speculation(llama, network_drafter("flexdraft", llama, budget=8, threshold=threshold)))[
                1:-1
            ]
        }

    assert (sizes(0), sizes(0.99)) == ({8}, {2})


@pytest.mark.parametrize(("node_seconds", "share"), [(0.0001, 1.0), (0.002, 0.0)])
def test_the_switch_keeps_to_the_cheaper_mode_and_follows_a_change(node_seconds, share):
    switch = ModeSwitch()

    def share_of_parallel_rounds(each, rounds):
        chosen = []
        for _ in range(rounds):
            chosen.append(switch.is_parallel(1, 16))
            switch.learn(chosen[-1], *((16, 16 * each) if chosen[-1] else (1, 0.005)))
            switch.count_pass(0.05)
        return sum(chosen[-300:]) / 300

    assert share_of_parallel_rounds(node_seconds, 300) == pytest.approx(share, abs=0.06)
    assert share_of_parallel_rounds(0.0021 - node_seconds, 900) == pytest.approx(1 - share, abs=0.06)


def test_a_large_batch_drafts_sequentially_while_a_small_one_does_not():
    switch = ModeSwitch()
    for _ in range(3):
        for sequences in (1, 32):
            switch.learn(False, sequences, 0.005 + 0.0001 * sequences)
            switch.learn(True, 16 * sequences, 0.0016 * sequences)
    assert (switch.is_parallel(1, 16), switch.is_parallel(32, 512)) == (True, False)


def test_the_default_mode_measures_both(llama):
    drafter = drafter_for(llama, "auto")
    assert speculation(llama, drafter, PROMPTS, 30).accepted > 30
    assert {is_parallel for is_parallel, _ in drafter.switch._seconds} == {False, True}


def test_the_default_mode_leaves_the_pass_to_a_graph(stand_in):
    model = tiny_model()
    assert speculation(model, drafter_for(model, "auto", kernels=False), PROMPTS, 12).accepted > 12
    assert ModelRunner.of(model).graph_count


@pytest.mark.parametrize(
    ("options", "words"), [({"mode": "both"}, "`mode` must be"), ({"threshold": 1}, "`threshold`")]
)
def test_bad_options(llama, options, words):
    with pytest.raises(ValueError, match=words):
        network_drafter("flexdraft", llama, **options)

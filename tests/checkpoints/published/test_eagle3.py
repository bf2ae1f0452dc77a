import pytest
import torch

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.tiny import VOCABULARY, random_prompts, tiny_model
from .reference import (
    DRAFT_TOKENS,
    SIZES,
    assert_logits,
    draft_logits,
    features,
    speculators_config,
    with_draft_vocabulary,
)

LLAMA = {**SIZES, "model_type": "llama", "num_hidden_layers": 1, "vocab_size": VOCABULARY, "rope_theta": 100.0}
USUAL_TAPS = [2, 4, 5]
SLIDING = {"layer_types": ["sliding_attention"], "sliding_window": 5, "use_sliding_window": True}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def their_network(speculators, target, layers=None, size=None, **own):
    config = speculators.Eagle3SpeculatorConfig(
        transformer_layer_config={**LLAMA, **(layers or {})},
        draft_vocab_size=size or len(DRAFT_TOKENS),
        speculators_config=speculators_config(target, "eagle3"),
        **own,
    )
    config.transformer_layer_config._attn_implementation = "eager"
    network = randomised(lambda: speculators.Eagle3DraftModel(config))
    with_draft_vocabulary(network)
    return network


def assert_drafts_as(network, target, folder, taps):
    """Their training pass unrolls along the tokens that it is given, so it can follow any path of our tree."""
    found, steps = draft_logits(target, load_drafter(target, folder, budget=48), max_new_tokens=6), []
    deepest = max(found, key=lambda one: len(one[1]))
    assert len(deepest[1]) > 1
    network.lm_head.register_forward_hook(lambda _module, _inputs, logits: steps.append(logits[0]))
    for ids, path, logits in [*found[::12], deepest]:
        text = torch.cat([ids, torch.tensor([path], dtype=torch.long)], dim=1)
        following = text[:, 1:]
        network(features(target, text[:, :-1], taps), following, torch.zeros_like(following), ttt_steps=len(path) + 1)
        assert_logits(logits[DRAFT_TOKENS if network.use_draft_vocab else ...], steps[-1][ids.shape[1] - 2])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 7]},
        {"norm_before_fc": True, "size": VOCABULARY},
        {"fc_norm": True, "layers": {"rope_scaling": {**LLAMA_3, "original_max_position_embeddings": 16}}},
        {"norm_output": True, "layers": {"model_type": "qwen3"}},
        {"layers": {"model_type": "qwen3", **SLIDING}},
    ],
)
def test_speculators_dialect(speculators, target, tmp_path, options):
    network = their_network(speculators, target, **options)
    network.save_pretrained(tmp_path)
    assert_drafts_as(network, target, tmp_path, options.get("eagle_aux_hidden_state_layer_ids", USUAL_TAPS))


def flat_weights(network):
    weights = network.state_dict().items()
    return {name.replace("layers.0", "midlayer"): one for name, one in weights if "embed" not in name}


@pytest.mark.parametrize(
    ("config", "taps"),
    [
        ({"architectures": ["LlamaForCausalLM"], "draft_vocab_size": len(DRAFT_TOKENS)}, USUAL_TAPS),
        ({"architectures": ["LlamaForCausalLM"]}, USUAL_TAPS),
        ({"model_type": "qwen3", "eagle_aux_hidden_state_layer_ids": [0, 1, 3]}, [0, 1, 3]),
        (
            {
                "architectures": ["LlamaForCausalLMEagle3"],
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]},
            },
            [1, 3, 7],
        ),
        ({"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 2, 6], "ttt_length": 7}, [1, 3, 7]),
        ({"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 3, 4, 6]}, [1, 2, 4, 5, 7]),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [], "use_aux_hidden_state": True}}, USUAL_TAPS),
        ({"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}}, USUAL_TAPS),
    ],
)
def test_the_authors_dialect_shares_the_targets_embedding(speculators, target, write, config, taps):
    network = their_network(
        speculators, target, size=config.get("draft_vocab_size", VOCABULARY), eagle_aux_hidden_state_layer_ids=taps
    )
    network.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    assert_drafts_as(network, target, write({**LLAMA, **config}, flat_weights(network)), taps)


@pytest.mark.parametrize(
    ("theirs", "config"),
    [
        ({"norm_before_fc": True}, {"eagle_config": {"norm_before_fc": True}}),
        ({"fc_norm": True}, {"use_aux_norm": True}),
    ],
)
def test_other_names_for_the_norms_and_no_head_of_its_own(speculators, target, write, theirs, config):
    network = their_network(speculators, target, **theirs)
    network.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    network.lm_head.weight.copy_(target.lm_head.weight[DRAFT_TOKENS])
    weights = {name: one for name, one in flat_weights(network).items() if name != "lm_head.weight"}
    for index, name in enumerate(["low", "mid", "high"] * ("fc_norm" in theirs)):
        weights[f"aux_norm_{name}.weight"] = weights.pop(f"fc_norm.{index}.weight")
    folder = write({**LLAMA, **config, "draft_vocab_size": len(DRAFT_TOKENS)}, weights)
    assert_drafts_as(network, target, folder, USUAL_TAPS)


def test_a_default_on_which_other_programs_differ_is_named(speculators, target, write, caplog):
    network = their_network(speculators, target)
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": LLAMA,
        "draft_vocab_size": len(DRAFT_TOKENS),
    }
    assert_drafts_as(network, target, write(config, network.state_dict()), USUAL_TAPS)
    assert "`norm_before_residual`. It is taken as false" in caplog.text
    with pytest.raises(ValueError, match=r"`eagle_config\.use_mtp_layernorm` to true"):
        load_drafter(target, write({**config, "eagle_config": {"use_mtp_layernorm": True}}, network.state_dict()))


@pytest.mark.parametrize("name", ["midlayer.hidden_norm.weight", "d2t"])
def test_a_missing_tensor_is_named_as_in_the_file(speculators, target, write, name):
    weights = flat_weights(their_network(speculators, target))
    del weights[name]
    with pytest.raises(ValueError, match=f"lacks the tensor {name}"):
        load_drafter(target, write({**LLAMA, "draft_vocab_size": len(DRAFT_TOKENS)}, weights), budget=4)


def test_a_language_model_of_one_layer_is_not_mistaken_for_one(tmp_path):
    model = tiny_model(num_hidden_layers=1)
    model.save_pretrained(tmp_path)
    drafter = load_drafter(model, tmp_path, budget=4)
    model.generate(**random_prompts(), max_new_tokens=12, assistant_model=drafter)
    assert drafter.stats.accepted > 3

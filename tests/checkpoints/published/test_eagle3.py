import pytest
import torch

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.tiny import VOCABULARY, random_prompts, tiny_model
from .reference import DRAFT_TOKENS, SIZES, assert_offered, features, offers, speculators_config, with_draft_vocabulary

LLAMA = {**SIZES, "model_type": "llama", "num_hidden_layers": 1, "vocab_size": VOCABULARY, "rope_theta": 100.0}
USUAL_TAPS = [2, 4, 5]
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
    rounds = offers(target, load_drafter(target, folder, budget=24), max_new_tokens=8)
    assert max(len(path) for _, found in rounds for path in found) > 1
    steps = []
    network.lm_head.register_forward_hook(lambda _module, _inputs, logits: steps.append(logits[0]))
    for ids, found in rounds:
        for path, children in list(found.items())[::3]:
            text = torch.cat([ids, torch.tensor([path], dtype=torch.long)], dim=1)
            following = text[:, 1:]
            network(
                features(target, text[:, :-1], taps), following, torch.zeros_like(following), ttt_steps=len(path) + 1
            )
            assert_offered(children, steps[-1][ids.shape[1] - 2], DRAFT_TOKENS if network.use_draft_vocab else None)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_before_residual": True, "eagle_aux_hidden_state_layer_ids": [0, 3, 7]},
        {"norm_before_fc": True, "size": VOCABULARY},
        {"fc_norm": True, "layers": {"rope_scaling": {**LLAMA_3, "original_max_position_embeddings": 16}}},
        {"norm_output": True, "layers": {"model_type": "qwen3"}},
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
    ],
)
def test_the_authors_dialect_shares_the_targets_embedding(speculators, target, write, config, taps):
    network = their_network(speculators, target, size=config.get("draft_vocab_size", VOCABULARY))
    network.embed_tokens.weight.copy_(target.get_input_embeddings().weight)
    assert_drafts_as(network, target, write({**LLAMA, **config}, flat_weights(network)), taps)


@pytest.mark.parametrize("name", ["midlayer.hidden_norm.weight", "lm_head.weight", "d2t"])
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

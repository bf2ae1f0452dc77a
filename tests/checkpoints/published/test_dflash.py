"""A wrong hidden layer or shift still gives the right text, so drafts are compared with other implementations."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.checkpoints.published import Checkpoint, dflash
from hf_specgen.networks.dflash import DFlash

from ...api.test_loading import assert_one_sentence
from ...support.networks import randomised
from ...support.releases import CACHE
from ...support.tiny import VOCABULARY
from .reference import (
    DRAFT_TOKENS,
    SIZES,
    assert_offered,
    features,
    offers,
    speculators_block,
    speculators_config,
    with_draft_vocabulary,
)

BLOCK, MASK, AFTER_LAYERS = 5, 7, [1, 4]
QWEN = {**SIZES, "model_type": "qwen3", "num_hidden_layers": 2, "vocab_size": VOCABULARY, "rope_theta": 100.0}
OWN = {"target_layer_ids": AFTER_LAYERS, "mask_token_id": MASK}
Z_LAB = {**QWEN, "architectures": ["DFlashDraftModel"], "block_size": BLOCK, "dflash_config": OWN, "rope_scaling": None}
DEEPSPEC = {**QWEN, **OWN, "architectures": ["Qwen3DSparkModel"], "block_size": BLOCK, "markov_rank": 0}
SPECULATORS = {
    "speculators_model_type": "dflash",
    "transformer_layer_config": QWEN,
    "aux_hidden_state_layer_ids": [2, 5],
    "draft_vocab_size": VOCABULARY,
    "block_size": BLOCK,
    "mask_token_id": MASK,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


def upstream_network(rope=None, layer_types=("full_attention",) * 2, **changes):
    config = transformers.MuseGlimmerAssistantConfig(
        **{**SIZES, **OWN, **changes},
        num_hidden_layers=2,
        block_size=BLOCK,
        layer_types=list(layer_types),
        rope_parameters={"rope_theta": 100.0, **(rope or {"rope_type": "default"})},
    )
    return randomised(lambda: transformers.MuseGlimmerAssistantModel(config))


def usual_names(network):
    weights = network.state_dict().items()
    return {name.replace("encoder.", "").replace("output_norm_enc", "hidden_norm"): one for name, one in weights}


def assert_drafts_as(network, target, folder, shifted=False):
    indices = [index + 1 for index in network.config.target_layer_ids]
    rounds = offers(target, load_drafter(target, folder, budget=16, shape="chain"))
    assert max(len(found) for _, found in rounds) == BLOCK - 1 + shifted
    for ids, found in rounds:
        block = torch.tensor([[ids[0, -1], *[MASK] * (BLOCK - 1)]])
        states = network(
            noise_embeds=target.get_input_embeddings()(block),
            context_hidden_states=features(target, ids[:, :-1], indices),
            position_ids=torch.arange(ids.shape[1] - 1 + BLOCK)[None],
            **{CACHE: _cache(network, ids.shape[1] - 1)},
        ).last_hidden_state
        for path, children in found.items():
            assert_offered(children, target.lm_head(states[0, len(path) + (not shifted)]))


def _cache(network, context):
    cache = transformers.cache_utils.DFlashCache(config=network.config)
    cache.set_previous_accepted_tokens(context)
    return cache


@pytest.mark.parametrize("window", [None, 3, 9])
def test_transformers_dialect(target, tmp_path, window):
    sliding = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": window}
    network = upstream_network(**(sliding if window else {}))
    network.save_pretrained(tmp_path)
    assert_drafts_as(network, target, tmp_path)


@pytest.mark.parametrize(
    ("changes", "upstream"),
    [
        ({}, {}),
        ({"block_size": None, "dflash_config": {**OWN, "block_size": BLOCK}}, {}),
        ({"dflash_config": {"mask_token_id": MASK}}, {"target_layer_ids": [1, 5]}),
        ({"rope_scaling": YARN}, {"rope": YARN}),
        (
            {"layer_types": ["sliding_attention"] * 2, "sliding_window": 7, "is_causal": False},
            {"layer_types": ["sliding_attention"] * 2, "sliding_window": 6},
        ),
    ],
)
def test_z_lab_dialect(target, write, changes, upstream):
    network = upstream_network(**upstream)
    assert_drafts_as(network, target, write({**Z_LAB, **changes}, usual_names(network)))


@pytest.mark.parametrize("after_layers", [AFTER_LAYERS, [-1, 2]])
def test_deepspec_dialect_is_shifted(target, write, after_layers):
    network = upstream_network(target_layer_ids=after_layers)
    copies = {"embed_tokens.weight": target.get_input_embeddings().weight, "lm_head.weight": target.lm_head.weight}
    folder = write({**DEEPSPEC, "target_layer_ids": after_layers}, usual_names(network) | copies)
    assert_drafts_as(network, target, folder, shifted=True)


def test_speculators_dialect_counts_layers_from_the_embedding(target, write):
    network = upstream_network()
    assert_drafts_as(network, target, write(SPECULATORS, usual_names(network)))


@pytest.mark.parametrize(
    ("own", "layers"),
    [
        ({}, {}),
        ({"sample_from_anchor": True, "draft_vocab_size": len(DRAFT_TOKENS)}, {"attention_bias": True}),
        ({}, {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}),
        ({"sliding_window_non_causal": True}, {"layer_types": ["sliding_attention"] * 2, "sliding_window": 4}),
    ],
)
def test_what_speculators_itself_saves_and_computes(speculators, target, tmp_path, own, layers):
    layers = {**QWEN, **layers, "use_sliding_window": "sliding_window" in layers}
    settings = {**SPECULATORS, **own, "transformer_layer_config": layers}
    config = speculators.DFlashSpeculatorConfig(**settings, speculators_config=speculators_config(target, "dflash"))
    config.transformer_layer_config._attn_implementation = "eager"
    network = randomised(lambda: speculators.DFlashDraftModel(config))
    with_draft_vocabulary(network)
    network.load_verifier_weights()
    network.save_pretrained(tmp_path)
    for ids, found in offers(target, load_drafter(target, tmp_path, budget=16)):
        logits = speculators_block(network, target, ids)
        for path, children in found.items():
            assert_offered(children, logits[len(path)], DRAFT_TOKENS if network.use_draft_vocab else None)


def test_z_labs_sliding_layers_are_causal(target, write):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 100}
    weights, found = usual_names(upstream_network()), []
    for config in ({**Z_LAB, **layers}, {**SPECULATORS, "transformer_layer_config": QWEN | layers}, Z_LAB):
        found.append(offers(target, load_drafter(target, write(config, weights), budget=8))[0][1][()])
    assert found[0] == pytest.approx(found[1], abs=1e-5)
    assert found[0] != pytest.approx(found[2], abs=1e-5)


@pytest.mark.parametrize(("width", "inner", "parameters"), [(4096, 12288, 1_048_626_432), (2560, 9728, 537_427_200)])
def test_the_published_qwen3_configurations_have_the_published_sizes(monkeypatch, width, inner, parameters):
    sizes = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": 32, "num_key_value_heads": 8}
    checkpoint = Checkpoint("published", lambda _: None)
    checkpoint.config = {
        **Z_LAB,
        **sizes,
        "head_dim": 128,
        "num_hidden_layers": 5,
        "dflash_config": {"mask_token_id": 1},
    }
    checkpoint.tensors = {}
    monkeypatch.setattr(dflash, "assemble", lambda kind, config, *_: config)
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(num_hidden_layers=36))
        network = DFlash(dflash.read_dflash(checkpoint, model))
    assert network.config.taps == [2, 10, 18, 26, 34]
    assert (len(network.state_dict()), sum(one.numel() for one in network.parameters())) == (58, parameters)


@pytest.mark.parametrize("layout", ["shards", "pickle"])
def test_other_weight_files(target, write, layout):
    network = upstream_network()
    weights = usual_names(network)
    folder = write(Z_LAB, weights)
    (folder / "model.safetensors").unlink()
    if layout == "pickle":
        torch.save(weights, folder / "pytorch_model.bin")
    else:
        places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(weights)}
        for file in set(places.values()):
            safetensors.torch.save_file(
                {name: weights[name] for name in weights if places[name] == file}, folder / file
            )
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_drafts_as(network, target, folder)


@pytest.mark.parametrize(
    ("config", "tensors", "words"),
    [
        (Z_LAB, {"layers.1.mlp.up_proj.weight": None}, "lacks the tensor layers.1.mlp.up_proj.weight"),
        (Z_LAB, {"layers.0.self_attn.qkv_proj.weight": torch.ones(2)}, "unknown tensor layers.0.self_attn.qkv_proj"),
        (Z_LAB, {"fc.weight": torch.ones(64, 64)}, r"misshapen tensor fc.weight \(\[64, 64\] instead of \[64, 128\]"),
        (Z_LAB, {"norm.weight": torch.ones(64).to(torch.float8_e4m3fn)}, "misshapen tensor norm.weight"),
        ({**Z_LAB, "dflash_config": {**OWN, "causal_head": True}}, {}, "dflash_config.causal_head"),
        ({**Z_LAB, "dflash_config": {**OWN, "projector_type": "domino"}}, {}, "dflash_config.projector_type"),
        ({**Z_LAB, "dflash_config": {"target_layer_ids": [1, 4]}}, {}, "`mask_token_id` is missing"),
        ({**Z_LAB, "dflash_config": {**OWN, "target_layer_ids": [1, 8]}}, {}, r"hidden states \[2, 9\]"),
        ({**Z_LAB, "dflash_config": {**OWN, "mask_token_id": 96}}, {}, "a token for its mask"),
        ({**Z_LAB, "block_size": "16"}, {}, '`block_size` cannot be "16"'),
        ({**Z_LAB, "rope_scaling": {"rope_type": "llama3"}}, {}, "rotary settings"),
        ({"model_type": "muse_glimmer_assistant", "block_size": "8"}, {}, "block_size"),
        ({**Z_LAB, "block_size": 1}, {}, "`block_size` of 1"),
        ({**Z_LAB, "vocab_size": 151936}, {}, "vocabulary of 151936"),
        ({**DEEPSPEC, "markov_rank": 256}, {}, "lacks the tensors markov_head.markov_w1.weight"),
        ({**DEEPSPEC, "markov_rank": 4, "markov_head_type": "deep"}, {}, "`markov_head_type` 'deep'"),
        ({**Z_LAB, "residual_multiplier": 0.5}, {}, "`residual_multiplier` to 0.5"),
        ({**Z_LAB, "attn_logit_softcapping": 50.0}, {}, "`attn_logit_softcapping`"),
        ({**Z_LAB, "dflash_config": {**OWN, "use_aux_hidden_state": False}}, {}, "use_aux_hidden_state` to false"),
        ({**SPECULATORS, "transformer_layer_config": {**QWEN, "mup": True}}, {}, "transformer_layer_config.mup"),
        ({**Z_LAB, "conv_kernel_size": 2, "conv_group_size": 7}, {}, "`conv_group_size` does not divide"),
        ({**SPECULATORS, "speculators_model_type": "peagle"}, {}, "'peagle'"),
        ({**SPECULATORS, "draft_vocab_size": 3}, {}, "lacks the tensor d2t"),
        ({**SPECULATORS, "draft_vocab_size": 3}, {"d2t": torch.tensor([0, 50, 95])}, "must hold offsets"),
        (
            {**SPECULATORS, "draft_vocab_size": 2},
            {"d2t": torch.tensor([0, 1]), "t2d": torch.arange(96) < 2},
            "disagree",
        ),
        ({**SIZES, **OWN, "model_type": "muse_glimmer_assistant", "num_hidden_layers": 2}, {}, "encoder.fc.weight"),
    ],
)
def test_what_does_not_fit_is_named(target, write, config, tensors, words):
    weights = {name: one for name, one in (usual_names(upstream_network()) | tensors).items() if one is not None}
    with pytest.raises(ValueError, match=words) as caught:
        load_drafter(target, write(config, weights), budget=4)
    assert_one_sentence(caught)
    assert "download" not in str(caught.value)


def test_a_key_can_be_declared_harmless_and_another_depth_is_only_a_warning(target, write, caplog):
    network = upstream_network()
    folder = write({**Z_LAB, "lab_notebook": 7, "num_target_layers": 36}, usual_names(network))
    with pytest.raises(ValueError, match=r"ignore_keys=\['lab_notebook'\]"):
        load_drafter(target, folder, budget=4)
    assert load_drafter(target, folder, budget=4, ignore_keys=["lab_notebook"]).aux_layers == (2, 5)
    assert "a model of 36 layers" in caplog.text


def test_no_code_is_run(target, write):
    class Trap:
        def __reduce__(self):
            return open, (str(folder / "sprung"), "w")

    folder = write({**Z_LAB, "auto_map": {"AutoModel": "dflash.DFlashDraftModel"}}, usual_names(upstream_network()))
    (folder / "dflash.py").write_text(f"open({str(folder / 'sprung')!r}, 'w')")
    load_drafter(target, folder, budget=4)
    (folder / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        load_drafter(target, folder, budget=4)
    torch.save({"fc.weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="not safe to open"):
        load_drafter(target, folder, budget=4)
    assert not (folder / "sprung").exists()

import pytest
import torch
import transformers

from hf_specgen import load_drafter

from ...support.oracle import DRAFTERS, Oracle
from ...support.releases import CACHE, RECURRENT, speculating
from ...support.state import differences, state_of
from ...support.tiny import random_prompts, shared_model, tiny_config, tiny_model

PROMPT = random_prompts()
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 20,
    "factor": 4.0,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}


def branched(output):
    return any(len(set(tree.parents)) < len(tree) for one in output.speculation.rounds for tree in one.trees.values())


@pytest.mark.parametrize("model_type", ["llama", "mistral", "qwen3", "qwen3_moe", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("backend", ["sdpa", "eager"])
def test_attention_models_take_trees(oracle, model_type, backend):
    output = oracle.check(shared_model(model_type, backend), PROMPT, output_logits=True)
    assert branched(output) or oracle.name not in ("scripted", "retrieval")


@pytest.mark.parametrize("model_type", speculating("qwen3_next", "qwen3_5_text", "lfm2"))
def test_hybrids_take_trees(oracle, model_type):
    output = oracle.check(shared_model(model_type), PROMPT, output_logits=True, use_cache=True)
    assert branched(output) or oracle.name not in ("scripted", "retrieval")


@pytest.mark.parametrize("model_type", speculating("mamba2", "bloom", "mpt", "gpt_neo"))
def test_purely_recurrent_and_alibi_models_take_chains(oracle, model_type):
    assert not branched(oracle.check(shared_model(model_type), PROMPT, output_logits=True, use_cache=True))


@pytest.mark.parametrize("model_type", [kind for kind in RECURRENT if not speculating(kind)])
def test_recurrent_models_run_plain_on_older_releases(model_type):
    Oracle("scripted").check(shared_model(model_type), PROMPT, use_cache=True, fallback="cannot be rewound")


def test_a_backend_without_tree_masks_gets_chains(oracle):
    transformers.AttentionInterface.register("elsewhere", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("elsewhere", transformers.AttentionMaskInterface()["sdpa"])
    model = tiny_model()
    model.set_attn_implementation("elsewhere")
    assert not branched(oracle.check(model, PROMPT))


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_a_draft_never_crosses_the_long_rope_switch(oracle, model_type):
    extra = {"original_max_position_embeddings": 20} if model_type == "phi3" else {}
    model = tiny_model(model_type, rope_parameters=dict(LONG_ROPE), max_position_embeddings=80, **extra)
    oracle.check(model, PROMPT, output_logits=True)


@pytest.mark.parametrize("shift", [0, 4])
def test_dynamic_rope(oracle, shift):
    model = tiny_model(rope_parameters=dict(DYNAMIC_ROPE), max_position_embeddings=26)
    oracle.check(model, PROMPT, position_ids=torch.arange(12)[None] + shift, output_logits=True)


def test_a_prompt_beyond_the_dynamic_rope_switch_runs_plain():
    model = tiny_model(rope_parameters=dict(DYNAMIC_ROPE), max_position_embeddings=26)
    Oracle("scripted").check(model, random_prompts([30]), max_new_tokens=1, fallback="dynamic RoPE")


@pytest.mark.parametrize("lengths", [[12], [12, 5]])
@pytest.mark.parametrize("model_type", ["t5", "bart"])
def test_encoder_decoder_models(oracle, model_type, lengths):
    model = shared_model(model_type, auto=transformers.AutoModelForSeq2SeqLM)
    oracle.check(model, random_prompts(lengths), output_logits=True, output_hidden_states=True)


def test_an_image_text_model(oracle):
    vision = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    model = tiny_model("llava", auto=transformers.AutoModelForImageTextToText, vision_config=vision)
    ids = torch.tensor([[5, 3, 3, 3, 3, 8, 9]])
    pixels = torch.randn(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    oracle.check(
        model, {"input_ids": ids, "pixel_values": pixels}, output_logits=True, suppress_tokens=[3], max_new_tokens=40
    )


def qwen_vl():
    """A model with positions in three dimensions, and a prompt with an image."""
    text = tiny_config(
        "qwen2_vl_text", rope_parameters={"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    )
    vision = {"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    model = tiny_model(
        "qwen2_vl",
        auto=transformers.AutoModelForImageTextToText,
        text_config=text,
        vision_config=vision,
        image_token_id=1,
    )
    ids = torch.tensor([[5, 3, 1, 1, 1, 1, 8, 9]])
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 1).long(), "image_grid_thw": torch.tensor([[1, 4, 4]])}
    inputs["pixel_values"] = torch.randn(16, 24, generator=torch.Generator().manual_seed(0))
    return model, inputs


def test_an_image_text_model_with_positions_in_three_dimensions():
    Oracle("scripted").check(*qwen_vl(), output_logits=True)


@pytest.mark.parametrize("kind", ["retrieval", "echo", "itself", "compiled"])
def test_loading_a_drafter_between_turns_keeps_the_positions_that_the_model_stored(kind):
    (model, image), (reference, _) = qwen_vl(), qwen_vl()
    options = {"max_new_tokens": 12, "suppress_tokens": [1, 3], "return_dict_in_generate": True}

    def second_turn(one, drafter):
        first = one.generate(**image, **options)
        ids = torch.cat([first.sequences, torch.tensor([[7, 8]])], dim=1)
        inputs = {"attention_mask": torch.ones_like(ids), CACHE: first[CACHE], "assistant_model": drafter()}
        return one.generate(ids, **inputs, **options).sequences

    if kind == "compiled":  # it has no view, so made-up tokens run on the model itself
        for one in (model, reference):
            one.forward = torch.compiler.disable(one.forward)
    source = {"itself": model, "compiled": None}.get(kind, kind)
    assert torch.equal(second_turn(model, lambda: load_drafter(model, source)), second_turn(reference, lambda: None))
    assert model.model.rope_deltas.tolist() == [[-2]]
    assert not differences(state_of(model), state_of(reference))


@pytest.mark.parametrize("has_view", [True, False])
def test_dynamic_rope_is_left_as_plain_decoding_leaves_it(has_view):
    models = [tiny_model(rope_parameters=dict(DYNAMIC_ROPE), max_position_embeddings=26) for _ in range(2)]
    for one in models if not has_view else ():
        one.forward = torch.compiler.disable(one.forward)
    model, reference = models
    for one in models:
        one.generate(**PROMPT, max_new_tokens=20)
    drafter = load_drafter(model)
    assert not differences(state_of(model), state_of(reference))
    model.generate(**PROMPT, max_new_tokens=30, assistant_model=drafter)
    reference.generate(**PROMPT, max_new_tokens=30)
    assert model.model.rotary_emb.max_seq_len_cached == 41
    assert not differences(state_of(model), state_of(reference))


@pytest.mark.parametrize("size", [70, 200])
@pytest.mark.parametrize("name", ["retrieval", "echo", "perfect-model"])
def test_a_drafter_follows_resized_embeddings(name, size):
    model, prompt = tiny_model(), {"input_ids": PROMPT["input_ids"] % 60, "max_new_tokens": 30}
    drafter = DRAFTERS[name](model, None)
    model.generate(**prompt, assistant_model=drafter)
    torch.manual_seed(0)
    model.resize_token_embeddings(size, mean_resizing=False)
    prompt["input_ids"][0, 3] = size - 1
    for _ in range(2):
        output = model.generate(**prompt, assistant_model=drafter, return_dict_in_generate=True)
        assert torch.equal(output.sequences, model.generate(**prompt))
    assert output.speculation.accepted > 5
    assert f"vocabulary {size}" in repr(drafter)

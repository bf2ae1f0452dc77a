"""Heads in each published layout, against Transformers' own `MtpModel`."""

import json
import logging
import pickle
import re

import pytest
import safetensors.torch
import torch
import transformers
from transformers import modeling_layers

import hf_specgen
from hf_specgen import load_drafter

from ..checkpoints.published.reference import assert_logits, draft_logits
from ..support import learnable
from ..support.networks import randomised
from ..support.releases import is_before
from ..support.tiny import random_prompts, tiny_model

pytestmark = pytest.mark.skipif(is_before("5.27"), reason="the reference needs `MtpModel.forward_layer`")
# For each layout, the names of the parts that Transformers calls enorm, hnorm, eh_proj, post_norm and mtp_block.
QWEN = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm", "layers.0")]
DEEPSEEK = [f"model.layers.4{name}" for name in (".enorm", ".hnorm", ".eh_proj", ".shared_head.norm", "")]
MIMO = [f"model.mtp_layers.0{name}" for name in (".token_layernorm", ".hidden_layernorm", ".input_proj")]
MIMO += ["model.mtp_layers.0.final_layernorm", "model.mtp_layers.0"]
LAYOUTS = {
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"], QWEN),
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm4_moe_lite"], DEEPSEEK),
    "qwen2": MIMO,
}


def their_head(model, layout):
    settings = {"num_mtp_layers": 1, "mtp_layer_types": ["full_attention"], "mtp_mlp_layer_types": ["sparse"]}
    vars(model.config.get_text_config()).update(settings, mtp_hidden_states_first=layout is MIMO)
    with torch.random.fork_rng():
        head = modeling_layers.MtpModel(model, 1).eval()
    randomised(lambda: head.layers)
    for name, weight in head.layers.named_parameters():
        weight -= int(layout is QWEN and "norm" in name)  # that family adds 1 to them
    return head


def published_tensors(head, layout):
    names, found = dict(zip(("enorm", "hnorm", "eh_proj", "post_norm", "mtp_block"), layout, strict=True)), {}
    for name, weight in head.layers[0].state_dict().items():
        part, _, rest = name.partition(".")
        if not (fused := re.fullmatch(r"mlp\.experts\.(gate_up|down)_proj", rest)):
            found[f"{names[part]}.{rest}"] = weight
            continue
        for index, expert in enumerate(weight):  # as they are published: one by one
            for kind, own in zip(kinds := fused[1].split("_"), expert.chunk(len(kinds)), strict=True):
                found[f"{names[part]}.mlp.experts.{index}.{kind}_proj.weight"] = own
    return {name: one.detach().clone() for name, one in found.items()}


def with_head(model, tensors, folder):
    """The model, loaded from a checkpoint that has the head in a shard of its own."""
    model.save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "body.safetensors")
    safetensors.torch.save_file(tensors, folder / "head.safetensors")
    places = dict.fromkeys(safetensors.torch.load_file(folder / "body.safetensors"), "body.safetensors")
    index = {"metadata": {}, "weight_map": places | dict.fromkeys(tensors, "head.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return type(model).from_pretrained(folder)


def model_and_head(model_type, folder, change=lambda tensors: tensors):
    model = tiny_model(model_type)
    head = their_head(model, LAYOUTS[model_type])
    return with_head(model, change(published_tensors(head, LAYOUTS[model_type])), folder), head


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return model_and_head("qwen3_5_text", tmp_path_factory.mktemp("qwen"))[0]


def their_logits(model, head, ids, path):
    cache, states = transformers.cache_utils.MtpCache(config=head.config), model.get_decoder()(ids[:, :-1])[0]
    states = head.forward_layer(0, states, torch.arange(1, ids.shape[1])[None], cache, input_ids=ids[:, 1:])[:, -1:]
    for position, token in enumerate(path, start=ids.shape[1]):
        states = head.forward_layer(0, states, torch.tensor([[position]]), cache, input_ids=torch.tensor([[token]]))
    return model.lm_head(states)[0, 0]


@pytest.mark.parametrize("model_type", LAYOUTS)
@torch.no_grad()
def test_every_branch_of_every_row_gets_the_logits_of_transformers_head(model_type, tmp_path):
    model, head = model_and_head(model_type, tmp_path)
    (tmp_path / "body.safetensors").rename(tmp_path / "unread")
    random_state = torch.get_rng_state()
    drafter = load_drafter(model, "mtp", budget=16, retrieval=False)
    assert torch.equal(torch.get_rng_state(), random_state)
    found = draft_logits(model, drafter, random_prompts([9, 4]), max_new_tokens=5)
    for ids, path, logits in [*found[::6], max(found, key=lambda one: len(one[1]))]:
        assert_logits(logits, their_logits(model, head, ids, path))


@torch.no_grad()
def test_qwen_3_5_with_its_image_encoder_and_all_in_one_file(tmp_path):
    model = tiny_model("qwen3_5", auto=transformers.AutoModelForImageTextToText)
    head = their_head(model, QWEN)
    model.save_pretrained(tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors") | published_tensors(head, QWEN)
    safetensors.torch.save_file({name: one.clone() for name, one in weights.items()}, tmp_path / "model.safetensors")
    for kind in (transformers.AutoModelForImageTextToText, transformers.AutoModelForCausalLM):
        loaded = kind.from_pretrained(tmp_path)
        for ids, path, logits in draft_logits(loaded, load_drafter(loaded, "mtp", budget=4, retrieval=False))[::3]:
            assert_logits(logits, their_logits(model, head, ids, path))


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_5_text", "deepseek_v3", "qwen2"])
def test_a_head_that_was_trained_with_its_model_has_most_drafts_accepted(model_type, tmp_path):
    model = tiny_model(model_type)
    head = their_head(model, LAYOUTS[model_type])

    def loss(ids):
        states = model.get_decoder()(ids, use_cache=False)[0]
        total = learnable.cross_entropy(model.lm_head(states[:, 1:-1]), ids[:, 2:])
        for depth in (1, 2):
            positions = torch.arange(ids.shape[1] - depth)[None]
            states = head.forward_layer(0, states[:, :-1], positions, None, input_ids=ids[:, depth:])
            total = total + learnable.cross_entropy(model.lm_head(states[:, :-1]), ids[:, depth + 1 :])
        return total

    learnable.fit([model, head], loss)
    tensors, shares = published_tensors(head, LAYOUTS[model_type]), []
    for name in ("right", "miswired"):
        loaded = with_head(model, tensors, tmp_path / name)
        shares.append(learnable.share_accepted(loaded, load_drafter(loaded, "mtp", budget=3, retrieval=False)))
        fc = f"{LAYOUTS[model_type][2]}.weight"
        tensors[fc] = tensors[fc].roll(64, dims=1)
    assert shares[0] > 0.8 > 0.6 > shares[1]  # what a miswired head still gets right varies with the CPU's rounding


def test_it_is_merged_with_retrieval_by_default_and_survives_saving(qwen, tmp_path):
    drafter, inputs = load_drafter(qwen, "mtp", budget=12), {**random_prompts([12, 5]), "max_new_tokens": 24}
    plain = qwen.generate(**inputs)
    assert torch.equal(qwen.generate(**inputs, assistant_model=drafter), plain)
    drafter.save_pretrained(tmp_path)
    for again in (load_drafter(qwen, tmp_path, budget=12), pickle.loads(pickle.dumps(drafter))):
        output = qwen.generate(**inputs, assistant_model=again, return_dict_in_generate=True)
        assert torch.equal(output.sequences, plain)
        assert output.speculation.tokens_per_row_pass > 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_its_drafts_can_be_sampled_and_it_follows_a_cast(tmp_path, dtype):
    model = model_and_head("glm4_moe", tmp_path)[0]
    drafter = load_drafter(model, "mtp", budget=8, retrieval=False)
    options = {"do_sample": True, "temperature": 3.0, "verifier": "multi-draft", "max_new_tokens": 30}
    torch.manual_seed(0)
    model.to(dtype).generate(**random_prompts([6, 3]), **options, assistant_model=drafter)
    assert drafter.stats.accepted > 10
    assert drafter.modules.network.rotary.inv_freq.dtype == torch.float32


def test_auto_prefers_it_and_passes_over_a_damaged_one(qwen, tmp_path, caplog):
    caplog.set_level(logging.INFO, "hf_specgen")
    assert load_drafter(qwen, "auto", budget=8).method == "mtp"
    assert not hasattr(load_drafter(qwen, "auto", budget=8, bits=8), "method")  # `bits` asks for the copy
    model = model_and_head("qwen2", tmp_path, lambda own: {k: one for k, one in own.items() if "k_proj" not in k})[0]
    assert not hasattr(load_drafter(model, "auto", budget=8), "method")
    assert re.search("chose 'mtp'.*cannot draft.*k_proj", caplog.text, re.DOTALL)


def test_use_mtp_still_runs_transformers_own_loop_beside_an_attached_drafter(tmp_path):
    model, inputs = model_and_head("deepseek_v3", tmp_path)[0], {**random_prompts(), "max_new_tokens": 8}
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.4.*"]  # Transformers knows only the real depth
    model.config.num_mtp_layers, plain = 1, model.generate(**inputs)
    drafter = hf_specgen.attach(model, load_drafter(model, "mtp", budget=8))
    with pytest.warns(hf_specgen.FallbackWarning, match="leave out `use_mtp`"):
        assert torch.equal(model.generate(**inputs, use_mtp=True), plain)
    assert drafter.stats.drafted == 0


def test_fp8_blocks_are_scaled(tmp_path):
    name = "model.mtp_layers.0.mlp.up_proj.weight"

    def in_fp8(own):
        return own | {name: (own[name] * 8).to(torch.float8_e4m3fn), f"{name}_scale_inv": torch.tensor([[1 / 8]])}

    model, head = model_and_head("qwen2", tmp_path, in_fp8)
    found = load_drafter(model, "mtp", budget=4).modules.network.layer.mlp.up_proj.weight
    torch.testing.assert_close(found, head.layers[0].mtp_block.mlp.up_proj.weight, atol=2e-3, rtol=0.07)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"mtp.norm.weight": None}, "lacks the tensor mtp.norm.weight"),
        ({"mtp.pre_fc_norm_hidden.weight": None}, "lacks the tensor mtp.pre_fc_norm_hidden.weight"),
        ({"mtp.layers.0.gain": torch.ones(2)}, "unknown tensor mtp.layers.0.gain"),
        ({"mtp.layers.0.mlp.up_proj.weight": torch.ones(2, 2)}, "misshapen tensor mtp.layers.0.mlp.up_proj.weight"),
        ({"mtp.layers.0.mlp.up_proj.qweight": torch.ones(2).int()}, "quantised"),
        ({"mtp.fc.weight": None}, "a layout that hf_specgen lacks"),
    ],
)
def test_what_does_not_fit_is_named(tmp_path, changes, words):
    def change(own):
        return {name: one for name, one in (own | changes).items() if one is not None}

    with pytest.raises(ValueError, match=words):
        load_drafter(model_and_head("qwen3_5_text", tmp_path, change)[0], "mtp")


def copy_of_last_layer(model, names, folder):
    """A head for a model that Transformers has no head class for."""
    model.save_pretrained(folder)
    saved, width = safetensors.torch.load_file(folder / "model.safetensors"), model.config.hidden_size
    layer = {names[4] + name.removeprefix("model.layers.3"): one for name, one in saved.items() if ".layers.3." in name}
    own = {f"{name}.weight": torch.ones(width) for name in names[:4]} | {
        f"{names[2]}.weight": torch.eye(width, 2 * width)
    }
    return with_head(model, layer | own, folder)


def test_a_head_with_sparse_attention_is_refused_at_once_and_auto_passes_over_it(tmp_path):
    model = copy_of_last_layer(tiny_model("deepseek_v32"), DEEPSEEK, tmp_path)
    with pytest.raises(ValueError, match="cannot take drafts"):
        load_drafter(model, "mtp", budget=4)
    assert type(load_drafter(model, "auto", budget=4)).__name__ != "MtpDrafter"


def test_a_decoder_class_that_builds_heads_itself_as_mimos_does(tmp_path):
    class Decoder(transformers.Qwen2Model):
        def __init__(self, config):
            super().__init__(config)
            self.mtp_layers = torch.nn.ModuleList(torch.nn.Linear(2, 2) for _ in range(config.num_nextn_predict_layers))

    model = copy_of_last_layer(tiny_model("qwen2"), MIMO, tmp_path)
    model.config.num_nextn_predict_layers = 1
    model.model = Decoder(model.config)
    assert load_drafter(model, "mtp", budget=4).method == "mtp"


def test_a_model_without_a_head_is_told_so(llama, saved_llama):
    with pytest.raises(ValueError, match="and it has none"):
        load_drafter(llama, "mtp")
    with pytest.raises(ValueError, match="holds no multi-token-prediction head"):
        load_drafter(type(llama).from_pretrained(saved_llama), "mtp")

"""Checked against copies of the target's last layers whose attention has the checkpoint's weights."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.releases import CACHE
from ...support.tiny import VOCABULARY, random_prompts
from .reference import assert_logits, draft_logits

FIRST, BLOCK = 5, 4
OWN = {"target_layer_ids": [5, 6, 7], "enable_anchor_bias_logits": True, "anchor_bias_rank": 10}


class Plain(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.layers = nn.ModuleList(qwen.Qwen3DecoderLayer(config, index) for index in range(FIRST, 8))
        self.norm, self.mask_embedding = qwen.Qwen3RMSNorm(64), nn.Parameter(torch.zeros(64))
        self.anchor_bias_mlp = nn.Sequential(nn.Linear(128, 10), nn.SiLU(), nn.Linear(10, VOCABULARY))

    def forward(self, model, ids):
        cache, states = model(ids[:, :-1])[CACHE], self.mask_embedding.expand(1, BLOCK, -1)
        rotation = model.model.rotary_emb(states, ids.shape[1] - 1 + torch.arange(BLOCK)[None])
        mask = torch.zeros(1, 1, BLOCK, ids.shape[1] - 1 + BLOCK)
        for own, layer in zip(self.layers, copy.deepcopy(model.model.layers[FIRST:]), strict=True):
            layer.self_attn = own.self_attn
            states = layer(states, attention_mask=mask, position_embeddings=rotation, **{CACHE: cache})
        normed = model.model.norm(states)[0, 1:]
        bonus = model.model.embed_tokens(ids[0, -1:]).expand_as(normed)
        return model.lm_head(normed) + self.anchor_bias_mlp(torch.cat([bonus, normed], dim=1))


@pytest.fixture(scope="module")
def plain(target):
    return randomised(lambda: Plain(target.config))


def config_for(target, **more):
    own = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_target_layers": 8, "block_size": BLOCK}
    return {**target.config.to_diff_dict(), **own, **more}


@pytest.mark.parametrize(("section", "mode"), [("flexdraft_config", "parallel"), ("dflash_config", "sequential")])
def test_both_modes_draft_as_the_plain_layers_do(target, plain, write, section, mode):
    drafter = load_drafter(
        target, write(config_for(target, **{section: OWN}), plain.state_dict()), budget=60, mode=mode, threshold=0
    )
    for ids, path, logits in draft_logits(target, drafter, random_prompts([40, 7]), 10)[::23]:
        assert_logits(logits, plain(target, ids)[len(path)])
    assert drafter.stats.accepted  # so groups after drafts were used too


def test_wrong_tensors_keys_and_depths_are_named(target, plain, write):
    weights = plain.state_dict()
    with pytest.raises(ValueError, match=r"`flexdraft_config\.gates`"):
        load_drafter(target, write(config_for(target, flexdraft_config={**OWN, "gates": 1}), weights))
    with pytest.raises(ValueError, match="needs a model with 7 layers"):
        load_drafter(target, write(config_for(target, flexdraft_config={**OWN, "target_layer_ids": [4]}), weights))
    weights["layers.0.gate.weight"] = weights.pop("mask_embedding")
    with pytest.raises(
        ValueError, match=r"lacks the tensor mask_embedding, and has the unknown tensor layers\.0\.gate"
    ):
        load_drafter(target, write(config_for(target, flexdraft_config=OWN), weights))

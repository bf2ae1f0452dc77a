"""Checked against a stepwise recurrence, and Transformers' own attention over a copy of the target's cache."""

import pytest
import torch
import transformers
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.releases import CACHE
from ...support.tiny import VOCABULARY, random_prompts, tiny_model
from .reference import SIZES, assert_logits, draft_logits, features

PATTERN, KV_LAYERS, TAPS, BLOCK = ["mamba", "attention", "mlp"] * 2, [5, 2], [1, 6], 4
HEADS, SIZE, STATE, GROUPS = 4, 6, 3, 2
INNER, SHARED = HEADS * SIZE, GROUPS * STATE


def layers_for(target, **more):
    own = {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY}
    return {**SIZES, **own, "rope_parameters": target.config.rope_parameters, **more}


def config_for(layers, **more):
    return {
        "speculators_model_type": "mamba_attn_hybrid",
        "transformer_layer_config": layers,
        "draft_vocab_size": VOCABULARY,
        **{"block_size": BLOCK, "mask_token_id": 3, "block_pattern": PATTERN},
        **{"latent_fusion_layer_ids": TAPS, "attn_kv_layer_ids": KV_LAYERS},
        **{"mamba_num_heads": HEADS, "mamba_head_dim": SIZE, "mamba_d_state": STATE, "mamba_n_groups": GROUPS},
        **more,
    }


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.in_proj = nn.Linear(64, 2 * INNER + 2 * SHARED + HEADS, bias=False)
        self.conv1d = nn.Conv1d(INNER + 2 * SHARED, INNER + 2 * SHARED, 4, padding=3, groups=INNER + 2 * SHARED)
        self.A_log, self.D, self.dt_bias = (nn.Parameter(torch.ones(HEADS)) for _ in range(3))
        self.norm, self.out_proj = qwen.Qwen3RMSNorm(INNER, 1e-5), nn.Linear(INNER, 64, bias=False)

    def forward(self, rows, state):
        gates, mixed, steps = self.in_proj(rows).split([INNER, INNER + 2 * SHARED, HEADS], dim=1)
        mixed, steps = nn.functional.silu(self.conv1d(mixed.T).T), nn.functional.softplus(steps + self.dt_bias)
        outputs, state = torch.zeros(len(rows), HEADS, SIZE), state.clone()
        for slot in range(len(rows)):
            inputs, (writes, reads) = mixed[slot, :INNER].view(HEADS, SIZE), mixed[slot, INNER:].view(2, GROUPS, STATE)
            for head, step in enumerate(steps[slot]):
                group, kept = head * GROUPS // HEADS, (-step * self.A_log[head].exp()).exp()
                state[head] = kept * state[head] + step * inputs[head].outer(writes[group])
                outputs[slot, head] = state[head] @ reads[group] + self.D[head] * inputs[head]
        return self.out_proj(self.norm(outputs.flatten(1) * nn.functional.silu(gates)))


class Plain(nn.Module):
    def __init__(self, layers):
        super().__init__()
        config = transformers.Qwen3Config(**layers, attn_implementation="eager")
        parts = {
            "mamba": lambda: {"ssm": Recurrence(), "ssm_norm": qwen.Qwen3RMSNorm(64, 1e-3)},
            "attention": lambda: {
                "self_attn": qwen.Qwen3Attention(config, 0),
                "input_layernorm": qwen.Qwen3RMSNorm(64, 1e-3),
            },
            "mlp": lambda: {"mlp": qwen.Qwen3MLP(config), "mlp_norm": qwen.Qwen3RMSNorm(64, 1e-3)},
        }
        self.layers = nn.ModuleList(nn.ModuleDict(parts[kind]()) for kind in PATTERN)
        self.fc, self.seed_projs = (
            nn.Linear(128, 64, bias=False),
            nn.ModuleList([nn.Linear(64, INNER * STATE, bias=False)]),
        )
        self.norm, self.hidden_norm = qwen.Qwen3RMSNorm(64, 1e-3), qwen.Qwen3RMSNorm(64, 1e-3)

    def forward(self, model, ids, windows=(None, None)):
        held, reads = model(ids[:, :-1])[CACHE].layers, zip(KV_LAYERS, windows, strict=True)
        start = self.seed_projs[0](self.hidden_norm(self.fc(features(model, ids, TAPS)[0, -2])))
        states = model.model.embed_tokens(torch.tensor([[ids[0, -1], *[3] * (BLOCK - 1)]]))
        rotation = model.model.rotary_emb(states, ids.shape[1] - 1 + torch.arange(BLOCK)[None])
        for own in self.layers:
            if "ssm" in own:
                states = states + own.ssm(own.ssm_norm(states[0]), start.view(HEADS, SIZE, STATE))
            elif "mlp" in own:
                states = states + own.mlp(own.mlp_norm(states))
            else:
                (layer, window), cache = next(reads), transformers.DynamicCache()
                cache.update(*(one[:, :, -(window or 0) :] for one in (held[layer].keys, held[layer].values)), 0)
                mask = window and torch.full((BLOCK, window + BLOCK), -torch.inf).triu(window + 1)[None, None]
                states = states + own.self_attn(own.input_layernorm(states), rotation, mask, cache)[0]
        return model.lm_head(self.norm(states))[0, 1:]


@pytest.mark.parametrize("windows", [(None, None), (5, None)])
def test_drafts_are_those_of_the_plain_network(target, write, windows):
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    plain = randomised(lambda: Plain(layers_for(target)))
    folder = write(config_for(layers_for(target, layer_types=kinds, sliding_window=5)), plain.state_dict())
    for ids, path, logits in draft_logits(target, load_drafter(target, folder, budget=8), random_prompts([12, 7]), 5)[
        ::3
    ]:
        assert_logits(logits, plain(target, ids, windows)[len(path)])


def test_a_markov_head_adds_its_bias_on_every_branch(target, write):
    plain, (first, second) = randomised(lambda: Plain(layers_for(target))), torch.randn(2, VOCABULARY, 5)
    weights = plain.state_dict() | {"markov_head.markov_w1.weight": first, "markov_head.markov_w2.weight": second}
    drafter = load_drafter(target, write(config_for(layers_for(target), markov_rank=5), weights), budget=8)
    for ids, path, logits in draft_logits(target, drafter, max_new_tokens=4)[::3]:
        assert_logits(logits, plain(target, ids)[len(path)] + second @ first[(path or ids[0])[-1]])


def test_a_target_that_rotates_part_of_each_head(write, monkeypatch):
    from transformers.models.phi3.modeling_phi3 import apply_rotary_pos_emb

    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
    target = tiny_model("phi3", num_hidden_layers=8, rope_parameters=rope, original_max_position_embeddings=512)
    monkeypatch.setattr(qwen, "apply_rotary_pos_emb", apply_rotary_pos_emb)
    plain = randomised(lambda: Plain(layers_for(target)))
    drafter = load_drafter(target, write(config_for(layers_for(target)), plain.state_dict()), budget=4)
    for ids, path, logits in draft_logits(target, drafter, max_new_tokens=4)[::2]:
        assert_logits(logits, plain(target, ids)[len(path)])


@pytest.mark.parametrize(
    ("layers", "own", "words"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 20000.0}}, {}, "layer 5 .* rotary settings"),
        ({"partial_rotary_factor": 0.5}, {}, "rotary settings"),
        ({}, {"attn_kv_layer_ids": [5, 8]}, "layer 8 .* no ordinary keys"),
        ({}, {"attn_kv_layer_ids": [5]}, "disagree"),
        ({}, {"block_pattern": "mamba conv mlp"}, "`block_pattern` must list"),
        ({}, {"mamba_seed_mode": "once"}, "`mamba_seed_mode` 'once'"),
        ({}, {"fc_norm": True}, "`fc_norm`"),
        ({}, {"use_qk_norm": False}, r"unknown tensors layers\.1\.self_attn\.k_norm"),
        ({}, {"markov_rank": 4}, r"lacks the tensors markov_head\.markov_w1"),
    ],
)
def test_what_would_spoil_the_drafts_is_refused(target, write, layers, own, words):
    weights = randomised(lambda: Plain(layers_for(target))).state_dict()
    with pytest.raises(ValueError, match=words):
        load_drafter(target, write(config_for(layers_for(target, **layers), **own), weights))

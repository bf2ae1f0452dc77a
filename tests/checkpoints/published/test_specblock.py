"""Checked against a plain pass through Transformers' Llama layers, with one mask over all slots of the text."""

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.tiny import VOCABULARY, random_prompts
from .reference import DRAFT_TOKENS, SIZES, assert_logits, draft_logits, features

SLOTS, TAPS = 3, [2, 4, 5]
LAYERS = {**SIZES, "head_dim": 16, "num_hidden_layers": 2, "vocab_size": VOCABULARY, "rope_theta": 100.0}
CONFIG = {
    **LAYERS,
    "architectures": ["LlamaForCausalLMSpecBlockShift"],
    "model_type": "llama",
    "draft_vocab_size": len(DRAFT_TOKENS),
    "_comment_specblock_shift": "a remark",
    "diffspec_draft_token_num": SLOTS,
    "rank_classes": 4,
}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        config = llama.LlamaConfig(**LAYERS, attn_implementation="eager")
        norms = {f"{name}_norm": llama.LlamaRMSNorm(64, 1e-3) for name in ("condition", "token", "query")}
        linears = {name: nn.Linear(192, 64, bias=False) for name in ("condition_proj", "fuse")}
        self.input_layer = nn.ModuleDict({**norms, **linears, "position_queries": nn.Embedding(SLOTS, 64)})
        self.layers = nn.ModuleList(llama.LlamaDecoderLayer(config, index) for index in range(2))
        self.shift_proj = nn.ModuleList([nn.Linear(128, 64, bias=False)])
        self.norm, self.lm_head = llama.LlamaRMSNorm(64, 1e-3), nn.Linear(64, len(DRAFT_TOKENS), bias=False)
        self.rank_head = nn.Sequential(nn.Linear(79, 256, bias=False), nn.SiLU(), nn.Linear(256, 4, bias=False))
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def run(self, blocks):
        """Each block is its condition, embedding and position, and the slots before it that it sees."""
        own, rows, positions = self.input_layer, [], []
        mask = torch.full((len(blocks) * SLOTS,) * 2, -torch.inf)
        for condition, embedded, position, sees in blocks:
            for slot, query in enumerate(own.position_queries.weight):
                mask[len(rows), [*sees, *range(len(rows) - slot, len(rows) + 1)]] = 0
                parts = own.condition_norm(condition), own.token_norm(embedded), own.query_norm(query)
                rows.append(own.fuse(torch.cat(parts)))
                positions.append(position + slot)
        states = torch.stack(rows)[None]
        given = {
            "attention_mask": mask[None, None],
            "position_embeddings": self.rotary(states, torch.tensor([positions])),
        }
        states = self.layers[0](states, **given)
        before = [row - (row % SLOTS > 0) for row in range(len(rows))]
        return self.layers[1](self.shift_proj[0](torch.cat([states, states[:, before]], dim=-1)), **given)[0]

    def after(self, model, ids, path):
        """The logits, the rank head's class, and the number of blocks along the path."""
        embed, conditions = model.model.embed_tokens.weight, self.input_layer.condition_proj(features(model, ids, TAPS))
        blocks = [
            (conditions[0, at - 1], embed[ids[0, at]], at, range((at - 1) * SLOTS)) for at in range(1, ids.shape[1])
        ]
        states, row = self.run(blocks), (len(blocks) - 1) * SLOTS
        for token in path:
            if row % SLOTS < SLOTS - 1 and token == DRAFT_TOKENS[self.lm_head(self.norm(states[row])).argmax()]:
                row += 1
                continue
            sees = [*blocks[-1][3], *range(row - row % SLOTS, row + 1)]
            blocks.append((states[row], embed[token], blocks[-1][2], sees))
            states, row = self.run(blocks), (len(blocks) - 1) * SLOTS
        logits = self.lm_head(normed := self.norm(states[row]))
        logs = logits.topk(20).values.log_softmax(dim=0)
        described = [*logs[:10], *(logs[0] - logs[rank] for rank in (1, 2, 4)), logs[0].exp(), -(logs.exp() @ logs)]
        return (
            logits,
            int(self.rank_head(torch.cat([normed, torch.stack(described)])).argmax()),
            len(blocks) - len(ids[0]) + 2,
        )


@pytest.fixture
def plain():
    network = randomised(Plain, seed=1)
    network.lm_head.weight *= 3
    return network


@pytest.fixture
def folder(write, plain):
    members = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill_(0, DRAFT_TOKENS, True)
    stale = {"d2t": torch.zeros_like(DRAFT_TOKENS), "t2d": torch.ones_like(members)}
    folder = write(CONFIG, plain.state_dict() | stale)
    torch.save({"d2t": DRAFT_TOKENS - torch.arange(len(DRAFT_TOKENS)), "t2d": members}, folder / "vocab_mapping.pt")
    return folder


def test_blocks_and_their_branching_are_those_of_a_plain_pass(target, plain, folder, monkeypatch):
    drafter, offered, lengths = load_drafter(target, folder, budget=48), [], set()
    next_logits = drafter.next_logits

    def note(paths):
        outputs = next_logits(paths)
        for state, own in paths.items():
            counts = [len(tokens) for tokens, _ in outputs[state].top_k(8)]
            offered.extend((count, path in state.scratch.slots) for count, path in zip(counts, own, strict=True))
        return outputs

    monkeypatch.setattr(drafter, "next_logits", note)
    for (ids, path, logits), (count, has_slot) in zip(
        draft_logits(target, drafter, random_prompts([40]), 4), offered, strict=True
    ):
        if has_slot:
            expected, rank, blocks = plain.after(target, ids, path)
            assert_logits(logits[DRAFT_TOKENS], expected)
            lengths.add(blocks)
        assert count == (0 if not has_slot else [2, 4, 10, 0][rank] if path else 20)
    assert lengths == {1, 2}


def test_every_wrong_tensor_and_an_unknown_key_are_named(target, plain, write):
    weights = plain.state_dict() | {"extra.weight": torch.ones(2)}
    del weights["input_layer.fuse.weight"]
    with pytest.raises(
        ValueError, match=r"lacks the tensors d2t, input_layer\.fuse\.weight, and has the unknown tensor extra"
    ):
        load_drafter(target, write(CONFIG, weights))
    with pytest.raises(ValueError, match="`slot_gates`"):
        load_drafter(target, write({**CONFIG, "slot_gates": 2}, weights))

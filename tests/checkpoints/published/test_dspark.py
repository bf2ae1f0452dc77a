"""DSpark and DFlash 2 against speculators' classes, and DSpark for Gemma 4 against Transformers' layers."""

from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from transformers.models.gemma4 import modeling_gemma4

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.releases import CACHE
from ...support.tiny import VOCABULARY, tiny_config
from .reference import (
    DRAFT_TOKENS,
    assert_logits,
    draft_logits,
    features,
    offers,
    speculators_block,
    speculators_config,
    with_draft_vocabulary,
)
from .test_dflash import BLOCK, DEEPSPEC, MASK, OWN, SPECULATORS


def their_network(target, method, **own):
    package, name = import_module(f"speculators.models.{method}"), {"dspark": "DSpark", "dflash2": "DFlash2"}[method]
    settings = {**SPECULATORS, **own, "speculators_model_type": method}
    config = getattr(package, f"{name}SpeculatorConfig")(
        **settings, speculators_config=speculators_config(target, method)
    )
    config.transformer_layer_config._attn_implementation = "eager"
    network = randomised(lambda: getattr(package, f"{name}DraftModel")(config))
    with_draft_vocabulary(network)
    network.load_verifier_weights()
    return network


def their_dspark(network, target, ids, path):
    """The logits after this path, and the confidence."""
    previous = torch.tensor([[ids[0, -1], *path]])
    states, logits = (speculators_block(network, target, ids, part)[None, : len(path) + 1] for part in (0, 1))
    logits = logits + network.markov_head.block_bias(prev_token_ids=previous, hidden_states=states)
    if network.confidence_head is None:
        return logits[0, -1], 1.0
    if network.config.confidence_head_with_markov:
        states = torch.cat([states, network.markov_head.prev_embeddings(previous)], dim=-1)
    return logits[0, -1], network.confidence_head(states)[0, -1].sigmoid()


@pytest.mark.parametrize(
    "own",
    [
        {},
        {"markov_head_type": "gated", "draft_vocab_size": len(DRAFT_TOKENS), "confidence_head_with_markov": False},
        {"markov_head_type": "rnn", "sample_from_anchor": False, "enable_confidence_head": False},
    ],
)
def test_dspark_biases_every_branch(speculators, target, tmp_path, own):
    network = their_network(target, "dspark", markov_rank=6, **own)
    network.save_pretrained(tmp_path)
    drafter, tokens = load_drafter(target, tmp_path, budget=24), DRAFT_TOKENS if network.use_draft_vocab else ...
    for ids, path, logits in draft_logits(target, drafter, max_new_tokens=6)[::4]:
        assert_logits(logits[tokens], their_dspark(network, target, ids, path)[0])
    ids, found = offers(target, drafter)[0]
    for path, children in found.items():
        logits, confidence = their_dspark(network, target, ids, path)
        assert max(children.values()) == pytest.approx(float(logits.softmax(dim=-1).max() * confidence), abs=1e-4)


def test_deepspecs_format(speculators, target, write):
    network = their_network(target, "dspark", markov_rank=6)
    weights = {name: one for name, one in network.state_dict().items() if not name.startswith("verifier")}
    own = {"markov_rank": 6, "markov_head_type": "vanilla", "num_anchors": 512, "num_target_layers": 8}
    folder = write({**DEEPSPEC, **own, "enable_confidence_head": True, "confidence_head_with_markov": True}, weights)
    for ids, path, logits in draft_logits(target, load_drafter(target, folder, budget=8), max_new_tokens=5)[::2]:
        assert_logits(logits, their_dspark(network, target, ids, path)[0])


def test_dflash_2_in_speculators_format(speculators, target, tmp_path):
    network = their_network(target, "dflash2", selector_rank=6)
    network.save_pretrained(tmp_path)
    for ids, path, logits in draft_logits(target, load_drafter(target, tmp_path, budget=16), max_new_tokens=6)[::3]:
        states, unary = (speculators_block(network, target, ids, part)[len(path)] for part in (0, 1))
        candidates, scores = network.candidate_selector.select(unary, states, torch.tensor((ids[0, -1], *path)[-1]))
        assert_logits(logits, torch.full_like(logits, -torch.inf).scatter(0, candidates, scores))


@pytest.mark.parametrize("keys_as_values", [False, True])
def test_dspark_for_gemma_4(target, write, keys_as_values):
    sizes = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2, "hidden_size_per_layer_input": 0}
    config = tiny_config("gemma4_text", **sizes, global_head_dim=32, attention_k_eq_v=keys_as_values)
    config._attn_implementation = "eager"
    body = randomised(lambda: modeling_gemma4.Gemma4TextModel(config))
    for layer in body.layers:
        layer.layer_scalar.fill_(0.8)
        layer.self_attn.q_norm.weight.mul_(0.2)
    sizes = {"fc": (128, 64), "lm_head": (64, VOCABULARY), "w1": (4, VOCABULARY), "w2": (4, VOCABULARY)}
    own = {name: randomised(lambda: torch.nn.Linear(*size, bias=False), len(name)) for name, size in sizes.items()}  # noqa: B023
    weights = {f"{name}.weight".replace("w", "markov_head.markov_w", name[0] == "w"): own[name].weight for name in own}
    weights |= body.state_dict() | {"hidden_norm.weight": body.norm.weight}
    settings = {**OWN, "architectures": ["Gemma4DSparkModel"], "block_size": BLOCK, "markov_rank": 4}
    folder = write({**config.to_dict(), **settings, "final_logit_softcapping": 2.0}, weights)

    for ids, path, logits in draft_logits(target, load_drafter(target, folder, budget=8), max_new_tokens=5)[::2]:
        context = body.norm(own["fc"](features(target, ids[:, :-1], [2, 5])))
        states, count = body.embed_tokens(torch.tensor([[ids[0, -1], *[MASK] * (BLOCK - 1)]])), context.shape[1]
        turns = body.rotary_emb(states, torch.arange(count + BLOCK)[None], "full_attention")
        for layer in body.layers:
            held = []

            def update(*new, held=held, **_):
                held.append(new[:2])
                return [torch.cat(parts, dim=2) for parts in zip(*held, strict=True)]

            shared = {"attention_mask": None, "shared_kv_states": {}, CACHE: SimpleNamespace(update=update)}
            layer.self_attn(context, [one[:, :count] for one in turns], **shared)
            states = layer(states, position_embeddings=[one[:, count:] for one in turns], **shared)
        capped = (own["lm_head"](body.norm(states))[0, len(path)] / 2).tanh() * 2
        assert_logits(logits, capped + own["w2"](own["w1"].weight[(ids[0, -1], *path)[-1]]))

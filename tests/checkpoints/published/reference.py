"""What our drafters offer in `generate`, and what the speculators package computes for the same text."""

from unittest import mock

import torch

from hf_specgen.drafters.network import drafter as network_drafter

from ...support.tiny import VOCABULARY, random_prompts

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 512,
}
DRAFT_TOKENS = torch.arange(VOCABULARY)[torch.arange(VOCABULARY) % 5 != 1]


def offers(model, drafter, max_new_tokens=12):
    """For each round: the text up to its root, and for each expanded path the probabilities of the children."""
    rounds, learn = [], network_drafter.NetworkState.learn

    def note(state, outcome):
        if state.predicted:
            found = {path: dict(zip(*one, strict=True)) for path, one in state.predicted.items()}
            rounds.append((torch.tensor([state.tokens]), found))
        learn(state, outcome)

    with mock.patch.object(network_drafter.NetworkState, "learn", note):
        model.generate(**random_prompts(), max_new_tokens=max_new_tokens, assistant_model=drafter)
    assert len(rounds) > 2
    return rounds


def draft_logits(model, drafter, inputs=None, max_new_tokens=8):
    """For every path that the network ran: the text up to the root, the path, and its logits."""
    found, next_logits = [], drafter.next_logits

    def note(paths):
        outputs = next_logits(paths)
        for state, own in paths.items():
            logits = outputs[state].target_logits()
            found.extend((torch.tensor([state.tokens]), path, row) for path, row in zip(own, logits, strict=True))
        return outputs

    inputs = {**(inputs or random_prompts()), "max_new_tokens": max_new_tokens}
    with mock.patch.object(drafter, "next_logits", note):
        assert model.generate(**inputs, assistant_model=drafter).tolist() == model.generate(**inputs).tolist()
    assert any(path for _, path, _ in found)
    return found


def assert_logits(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def assert_offered(children, logits, tokens=None):
    """The children are the likeliest tokens of these logits, with their probabilities."""
    probabilities, offered = logits.softmax(dim=-1), torch.tensor(list(children.values()))
    places = [token if tokens is None else tokens.tolist().index(token) for token in children]
    for expected in probabilities[places], probabilities.topk(len(children)).values:  # a tie may fall either way
        torch.testing.assert_close(offered, expected, atol=2e-5, rtol=1e-3)


def features(model, ids, indices):
    states = model(ids, output_hidden_states=True).hidden_states
    return torch.cat([states[index] for index in indices], dim=-1)


def speculators_config(model, algorithm):
    proposal = {"proposal_type": "greedy", "speculative_tokens": 4}
    verifier = {"name_or_path": model.name_or_path, "architectures": [type(model).__name__]}
    return {
        "algorithm": algorithm,
        "proposal_methods": [proposal],
        "default_proposal_method": "greedy",
        "verifier": verifier,
    }


def with_draft_vocabulary(network):
    members = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill_(0, DRAFT_TOKENS, True)
    network.load_vocab_mappings(members, DRAFT_TOKENS - torch.arange(len(DRAFT_TOKENS)))


def speculators_block(network, model, ids, part=1):
    """Its logits, or with `part=0` its hidden states, for the block at the last token. It must not see later ones."""
    anchor, ids = torch.tensor([ids.shape[1] - 1]), torch.nn.functional.pad(ids, (0, network.block_size), value=9)
    taps = features(model, ids, network.target_layer_ids)
    with mock.patch("speculators.models.dflash.core.select_anchors", return_value=(anchor, torch.tensor([True]))):
        logits = network._backbone_forward(
            taps, ids, torch.ones_like(ids), taps[..., : network.hidden_size], torch.zeros_like(ids), max_anchors=1
        )[part]
    return logits[0, int(not network.config.sample_from_anchor) :]

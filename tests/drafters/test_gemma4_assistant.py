"""Against Transformers' own assistants, called as its own assisted generation calls them."""

import pytest
import torch
import transformers

from hf_specgen import load_drafter

from ..checkpoints.published.reference import assert_logits, draft_logits
from ..support import learnable
from ..support.networks import randomised
from ..support.releases import is_before
from ..support.state import differences, state_of
from ..support.tiny import WINDOW, random_prompts, tiny_config, tiny_model

pytestmark = pytest.mark.skipif(is_before("5.25"), reason="the tiny Gemma 4 models need a later release")
LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "global_head_dim": 32}
NO_EXTRAS = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}


def gemma(family="gemma4", **changes):
    model = tiny_model(f"{family}_text", **LAYERS, **changes)
    for layer in model.model.layers:  # Gemma does not scale its scores, and large ones would magnify rounding
        layer.self_attn.q_norm.weight.data.mul_(0.2)
    return model


def assistant_of(family="gemma4", text=None, **options):
    extras = NO_EXTRAS if family == "gemma4" else {}
    text = tiny_config(f"{family}_text", **{**LAYERS, **extras, "hidden_size": 48, **(text or {})})
    config = transformers.AutoConfig.for_model(
        f"{family}_assistant", text_config=text, backbone_hidden_size=64, **options
    )
    assistant = randomised(lambda: transformers.AutoModelForCausalLM.from_config(config))
    for layer in assistant.model.layers:
        layer.self_attn.q_norm.weight.mul_(0.2)
    if assistant.masked_embedding is not None:
        assistant.masked_embedding.token_ordering.copy_(torch.arange(96) * 7 % 96)
    return assistant


def their_steps(model, assistant, ids, tokens):
    """The logits after each of these tokens, which follow `ids`."""
    output = model.model(ids, return_shared_kv_states=True)
    shared, states = {kind: output.shared_kv_states[kind] for kind in LAYERS["layer_types"]}, output[0][:, -1:]
    shared["sliding_attention"] = [
        one[:, :, 1 - WINDOW :] for one in shared["sliding_attention"]
    ]  # as a cache has them
    for token in tokens.split(1, dim=1):
        inputs = torch.cat([model.get_input_embeddings()(token), states], dim=-1)
        output = assistant(inputs_embeds=inputs, position_ids=torch.tensor([[ids.shape[1]]]), shared_kv_states=shared)
        states = output.last_hidden_state
        yield output.logits


@pytest.mark.parametrize(
    ("target", "options", "call"),
    [
        ({}, {}, {}),
        (
            {"num_kv_shared_layers": 2},
            {"use_ordered_embeddings": True, "num_centroids": 8, "centroid_intermediate_top_k": 3},
            {},
        ),
        ({"family": "gemma4_unified"}, {"family": "gemma4_unified"}, {}),
        ({}, {}, {"output_hidden_states": True}),
        ({}, {}, "chains"),
    ],
)
@torch.no_grad()
def test_every_branch_of_every_row_gets_the_assistants_logits(target, options, call, monkeypatch):
    model, assistant = gemma(**target), assistant_of(**options)
    if call == "chains":
        monkeypatch.setattr("hf_specgen.runner.capabilities.allows_trees", lambda *_, **__: False)
    elif call:  # only padded passes return these
        model.generation_config.update(return_dict_in_generate=True, **call)
        monkeypatch.setattr(model, "generate", lambda *a, **k: type(model).generate(model, *a, **k).sequences, False)
    before = state_of(assistant)
    found = draft_logits(model, load_drafter(model, assistant, budget=16), random_prompts([12, 4]), max_new_tokens=7)
    assert not differences(state_of(assistant), before)
    for ids, path, logits in found[::7]:
        *_, expected = their_steps(model, assistant, ids[:, :-1], torch.tensor([[ids[0, -1], *path]]))
        is_scored = logits.isfinite()
        assert is_scored.sum() == (36 if "num_centroids" in options else 96)
        assert_logits(logits[is_scored], expected[0, 0, is_scored])


@pytest.mark.slow
def test_an_assistant_that_was_trained_with_its_model_has_most_drafts_accepted(tmp_path):
    model, assistant = gemma(), assistant_of()

    def loss(ids):
        total, cut = learnable.cross_entropy(model(ids).logits[:, 1:-1], ids[:, 2:]), int(torch.randint(3, 13, ()))
        logits = torch.cat(list(their_steps(model, assistant, ids[:, :cut], ids[:, cut : cut + 2])), dim=1)
        return total + learnable.cross_entropy(logits, ids[:, cut + 1 : cut + 3])

    learnable.fit([model, assistant], loss, steps=250)
    assistant.save_pretrained(tmp_path)
    assert learnable.share_accepted(model, load_drafter(model, tmp_path, budget=3)) > 0.8


def test_it_loads_by_name_and_merges_with_retrieval(tmp_path):
    model, inputs = gemma(), {**random_prompts(), "max_new_tokens": 24}
    assistant_of().save_pretrained(tmp_path)
    drafter = load_drafter(model, tmp_path, budget=8, retrieval=True)
    for _ in range(2):
        assert torch.equal(model.generate(**inputs, assistant_model=drafter), model.generate(**inputs))
    assert drafter.stats.accepted > 10


def test_a_model_whose_keys_do_not_fit_is_refused(llama):
    for model, assistant in ((llama, assistant_of()), (gemma(), assistant_of(text={"num_key_value_heads": 1}))):
        with pytest.raises(ValueError, match="reads the keys and values of a Gemma 4 model"):
            load_drafter(model, assistant)

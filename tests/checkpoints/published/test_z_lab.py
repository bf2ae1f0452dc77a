"""The settings of the native DFlash format, and DFlash 2, against the classes in z-lab's own package."""

import pytest
import torch
import transformers

from hf_specgen import load_drafter

from ...support.networks import randomised
from ...support.tiny import tiny_model
from .reference import assert_logits, draft_logits, features
from .test_dflash import BLOCK, MASK, OWN, QWEN, Z_LAB

SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6, "use_sliding_window": True}
DFLASH_2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 6, "selector_top_k": 10}


@pytest.fixture(scope="module")
def z_lab():
    return pytest.importorskip("dflash.model")


def their_network(z_lab, kind="DFlashDraftModel", own=None, **changes):
    sizes = {name: one for name, one in QWEN.items() if name != "model_type"}
    own = {**OWN, **(own or {})}
    config = transformers.Qwen3Config(**sizes, **changes, block_size=BLOCK, num_target_layers=8, dflash_config=own)
    return randomised(lambda: getattr(z_lab, kind)(config))


def their_states(z_lab, network, target, ids, mask=None):
    scale = z_lab._draft_value(network.config, "input_embedding_scale", 1.0)
    noise = z_lab._raw_input_embeddings(target, torch.tensor([[ids[0, -1], *[MASK] * (BLOCK - 1)]]), scale)
    if mask is not None:
        noise[0, 1:] = mask
    taps = features(target, ids[:, :-1], [index + 1 for index in network.target_layer_ids])
    return network(torch.arange(ids.shape[1] - 1 + BLOCK)[None], noise_embedding=noise, target_hidden=taps)


def assert_drafts_as(z_lab, network, target, folder, shifted=False, mask=None, **options):
    for ids, path, logits in draft_logits(target, load_drafter(target, folder, budget=8, shape="chain", **options)):
        states = their_states(z_lab, network, target, ids, mask)
        assert_logits(logits, network.compute_logits(states, target.lm_head)[0, len(path) + (not shifted)])


@pytest.mark.parametrize(
    "settings",
    [
        {"final_logit_softcapping": 1.5, "output_multiplier": 0.7, "input_embedding_scale": 3.0},
        {"own": {"final_logit_softcapping": 2, "output_multiplier": 1.0}, "final_logit_softcapping": 30.0},
        SLIDING,
        {**SLIDING, "is_causal": False, "own": {"causal": True}},
        {**SLIDING, "is_causal": True, "own": {"causal": False}},
    ],
)
def test_what_z_lab_itself_saves_and_computes(z_lab, target, tmp_path, settings):
    network = their_network(z_lab, **settings)
    network.save_pretrained(tmp_path)
    assert_drafts_as(z_lab, network, target, tmp_path)


@pytest.mark.parametrize(
    ("own", "theirs"),
    [
        ({"causal": True}, {"is_causal": True}),
        (
            {"use_swa": True, "swa_window_size": 6},
            {**SLIDING, "layer_types": ["sliding_attention"] * 2, "is_causal": False},
        ),
    ],
)
def test_modelopts_keys_mean_what_z_labs_do(z_lab, target, write, own, theirs):
    network = their_network(z_lab, **theirs)
    assert_drafts_as(z_lab, network, target, write({**Z_LAB, "dflash_config": OWN | own}, network.state_dict()))


def test_sample_from_anchor(z_lab, target, write):
    network = their_network(z_lab)
    assert_drafts_as(z_lab, network, target, write({**Z_LAB, "sample_from_anchor": True}, network.state_dict()), True)


def test_rotary_pairs_of_neighbouring_channels(z_lab, target, write, monkeypatch):
    def rotate(query, key, cos, sin):
        turn = torch.complex(*(one[:, None, :, : one.shape[-1] // 2] for one in (cos, sin)))
        pairs = (torch.view_as_complex(one.contiguous().unflatten(-1, (-1, 2))) for one in (query, key))
        return [torch.view_as_real(one * turn[:, :, -one.shape[2] :]).flatten(-2) for one in pairs]

    monkeypatch.setattr(z_lab, "apply_rotary_pos_emb", rotate)
    network = their_network(z_lab)
    assert_drafts_as(z_lab, network, target, write({**Z_LAB, "is_neox_style": False}, network.state_dict()))


@pytest.mark.parametrize("is_named", [False, True])
def test_a_mask_embedding_in_a_file_of_its_own(z_lab, target, write, is_named):
    network, mask = their_network(z_lab), torch.linspace(-1, 1, 64)
    folder = write(Z_LAB, network.state_dict())
    torch.save({"embedding": mask[None], "mask_token_id": MASK} if is_named else mask, folder / "mask_embedding.pt")
    assert_drafts_as(z_lab, network, target, folder, mask=mask)
    torch.save({"embedding": mask, "mask_token_id": MASK + 1}, folder / "mask_embedding.pt")
    with pytest.raises(ValueError, match="for the mask token 7"):
        load_drafter(target, folder)


def test_gemmas_embedding_scale_is_applied_only_on_request(z_lab, write):
    gemma = tiny_model("gemma3_text", num_hidden_layers=8, layer_types=None)
    folder = write(Z_LAB, their_network(z_lab).state_dict())
    assert_drafts_as(z_lab, their_network(z_lab), gemma, folder)
    assert_drafts_as(z_lab, their_network(z_lab, input_embedding_scale=8.0), gemma, folder, scale_embeddings=True)


def test_dflash_2_rescores_every_branch(z_lab, target, write, monkeypatch):
    network, scores = their_network(z_lab, "DFlash2DraftModel", DFLASH_2), []
    weights = {name.replace("codebook.weight", "codebook"): one for name, one in network.state_dict().items()}
    folder = write({**Z_LAB, "architectures": ["DFlash2DraftModel"], "dflash_config": OWN | DFLASH_2}, weights)
    monkeypatch.setattr(z_lab, "_sampling_probs", lambda own, _: scores.append(own[0, 0]) or own.softmax(dim=-1))
    found = draft_logits(target, load_drafter(target, folder, budget=24), max_new_tokens=6)
    assert len({path for _, path, _ in found if len(path) == 1}) > 3
    for ids, path, logits in found[::2]:
        slot = their_states(z_lab, network, target, ids)[:, len(path) + 1, None]
        _, candidates, _ = network.propose(slot, torch.tensor(path[-1:] or [ids[0, -1]]), target.lm_head, 1.0)
        assert_logits(logits, torch.full_like(logits, -torch.inf).scatter(0, candidates[0, 0], scores[-1]))

import json
import shlex

import pytest
import safetensors.torch
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.cli import main
from hf_specgen.drafters.base import Settings
from hf_specgen.drafters.dflash import DFlashDrafter
from hf_specgen.drafters.eagle3 import Eagle3Drafter

from ...support.networks import network_drafter, random_dflash, random_eagle3
from .reference import DRAFT_TOKENS, assert_offered, offers, speculators_block
from .test_eagle3 import assert_drafts_as

SLIDING = {"windows": [4, 4], "windows_from_anchor": True, "causal_windows": True}


def export(target, folder, *more):
    places = ["--drafter", str(folder / "ours"), "--output", str(folder / "theirs")]
    return main(["export", "--model", target.name_or_path, *places, *more])


def save(target, folder, **options):
    DFlashDrafter(target, Settings(), random_dflash(**options)).save_pretrained(folder / "ours")


@pytest.mark.parametrize("options", [{}, {"tokens": DRAFT_TOKENS.tolist(), "shifted": True}, SLIDING])
def test_speculators_loads_it_and_computes_the_same(speculators, target, tmp_path, options):
    save(target, tmp_path, **options)
    assert export(target, tmp_path) == 0
    config = speculators.SpeculatorModelConfig.from_pretrained(tmp_path / "theirs")
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(tmp_path / "theirs", config=config).eval()
    rounds = offers(target, load_drafter(target, tmp_path / "ours", budget=16))
    for ids, found in rounds:
        logits = speculators_block(theirs, target, ids)
        assert len(logits) == config.speculators_config.proposal_methods[0].speculative_tokens
        for path, children in found.items():
            assert_offered(children, logits[len(path)], DRAFT_TOKENS if "tokens" in options else None)
    again = offers(target, load_drafter(target, tmp_path / "theirs", budget=16))
    torch.testing.assert_close(again, rounds, atol=1e-5, rtol=1e-4)
    written = json.loads((tmp_path / "theirs" / "config.json").read_text())
    own_fields = type(config).model_fields.keys() - vars(transformers.PreTrainedConfig()).keys()
    assert {name for name in own_fields if name not in written} <= {"transformers_version"}


@pytest.mark.parametrize("options", [{}, {"tokens": DRAFT_TOKENS.tolist()}])
def test_speculators_loads_eagle3_and_computes_the_same(speculators, target, tmp_path, capsys, options):
    Eagle3Drafter(target, Settings(), random_eagle3(**options)).save_pretrained(tmp_path / "ours")
    assert export(target, tmp_path) == 0
    assert '"method": "eagle3"' in capsys.readouterr().out
    config = speculators.SpeculatorModelConfig.from_pretrained(tmp_path / "theirs")
    config.transformer_layer_config._attn_implementation = "eager"
    theirs = speculators.SpeculatorModel.from_pretrained(tmp_path / "theirs", config=config).eval()
    for folder in ("ours", "theirs"):
        assert_drafts_as(theirs, target, tmp_path / folder, config.eagle_aux_hidden_state_layer_ids)
    written = json.loads((tmp_path / "theirs" / "config.json").read_text())
    own_fields = type(config).model_fields.keys() - vars(transformers.PreTrainedConfig()).keys()
    assert {name for name in own_fields if name not in written} <= {"transformers_version"}


def test_the_keys_that_fail_silently(target, tmp_path, capsys):
    save(target, tmp_path, tokens=[0, 2, 5], block_size=8)
    export(target, tmp_path)
    *command, settings = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert command == ["vllm", "serve", target.name_or_path, "--speculative-config"]
    assert json.loads(settings) == {"method": "dflash", "model": str(tmp_path / "theirs"), "num_speculative_tokens": 7}
    config = json.loads((tmp_path / "theirs" / "config.json").read_text())
    assert (config["sliding_window_non_causal"], config["sample_from_anchor"]) == (True, False)
    assert (config["draft_vocab_size"], config["aux_hidden_state_layer_ids"]) == (3, [1, 3])
    assert config["speculators_config"]["proposal_methods"][0]["speculative_tokens"] == 7
    assert config["transformer_layer_config"]["rope_parameters"]["rope_theta"] == 100
    weights = safetensors.torch.load_file(tmp_path / "theirs" / "model.safetensors")
    assert (weights["d2t"].tolist(), weights["t2d"].nonzero()[:, 0].tolist()) == ([0, 1, 3], [0, 2, 5])


@pytest.mark.parametrize("change", [{"is_causal": True}, {"dflash_config": {"causal": True}}])
def test_a_key_of_another_format_is_not_ignored(target, tmp_path, change):
    save(target, tmp_path)
    export(target, tmp_path)
    path = tmp_path / "theirs" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ValueError, match=f"sets `{next(iter(change))}"):
        load_drafter(target, tmp_path / "theirs")


def test_only_an_earlier_export_is_replaced_and_only_on_request(target, tmp_path, capsys):
    save(target, tmp_path)
    assert [export(target, tmp_path), export(target, tmp_path), export(target, tmp_path, "--overwrite")] == [0, 2, 0]
    (tmp_path / "model.safetensors").write_text("mine")
    for taken in (tmp_path / "ours", target.name_or_path, tmp_path):
        assert export(target, tmp_path, "--overwrite", "--output", str(taken)) == 2
        assert "other work" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda target, folder: save(target, folder, windows=[4, None]), "cannot express"),
        (lambda target, folder: save(target, folder, causal_full=True), "cannot express"),
        (lambda target, folder: network_drafter("dels", target).save_pretrained(folder / "ours"), "no place for"),
        (lambda target, folder: target.save_pretrained(folder / "ours"), "Only a DFlash drafter"),
        (lambda target, folder: None, "No drafter was found"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(target, tmp_path, capsys, make, words):
    make(target, tmp_path)
    assert export(target, tmp_path) == 2
    assert words in capsys.readouterr().err
    assert not (tmp_path / "theirs").exists()

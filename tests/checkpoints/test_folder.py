import copy
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import ModelCard

from hf_specgen import load_drafter
from hf_specgen.hf.pretrained import load_model, load_tokenizer

from ..api.test_loading import assert_one_sentence
from ..support.tiny import random_prompts, tiny_model

VERSION_1 = Path(__file__).parent / "version_1"


def offered(model, drafter, seed=0):
    options = {"max_new_tokens": 30, "assistant_model": drafter, "return_dict_in_generate": True}
    return model.generate(**random_prompts(seed=seed), **options).speculation


@pytest.fixture
def saved(llama, tmp_path):
    drafter = load_drafter(llama, budget=8)
    offered(llama, drafter)
    drafter.save_pretrained(tmp_path / "drafter")
    return tmp_path / "drafter"


@pytest.mark.parametrize("options", [{}, {"source": "echo", "exit_layer": 3, "buffer": 2}])
def test_a_loaded_drafter_knows_what_the_saved_one_did_and_resets_to_it(llama, tmp_path, options):
    drafter = load_drafter(llama, budget=8, **options)
    cold = offered(llama, drafter).passes
    drafter.save_pretrained(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["README.md", "config.json", "drafter.safetensors"]
    loaded = load_drafter(llama, tmp_path, budget=8)
    assert (type(loaded), getattr(loaded, "exit_layer", None)) == (type(drafter), options.get("exit_layer"))
    for name, tensor in drafter.contents().tensors.items():
        assert name == "frequent" or torch.equal(loaded.contents().tensors[name], tensor)
    first = offered(llama, loaded)
    assert first.passes == offered(llama, drafter).passes < cold / 2
    offered(llama, loaded, seed=1)
    loaded.reset()
    assert offered(llama, loaded).rounds == first.rounds


@pytest.mark.parametrize("method", ["retrieval", "echo"])
def test_format_version_1_still_loads_whole(method):
    model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1 / "model")
    drafter = load_drafter(model, VERSION_1 / method, budget=8)
    stored = safetensors.torch.load_file(VERSION_1 / method / "drafter.safetensors")
    for name, tensor in drafter.contents().tensors.items():
        assert torch.equal(stored.pop(name), tensor), name
    assert list(stored) == ["target.fingerprint"]
    assert offered(model, drafter).tokens_per_pass > offered(model, load_drafter(model, budget=8)).tokens_per_pass


def test_a_low_bit_drafter_of_format_version_1_still_loads_whole():
    model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1 / "wide_model")  # a group has 32 inputs
    drafter = load_drafter(model, VERSION_1 / "self", budget=8)
    stored = safetensors.torch.load_file(VERSION_1 / "self" / "drafter.safetensors")
    del stored["target.fingerprint"]
    torch.testing.assert_close(drafter.contents().tensors, stored, atol=0, rtol=0)
    assert drafter.bits == 8
    assert offered(model, drafter).tokens_per_pass > 3


@pytest.mark.parametrize("name", ["dflash", "dflash with dels", "eagle3", "specblock", "hspec", "flexdraft"])
def test_networks_of_format_version_1_still_draft_the_same(name, monkeypatch):
    monkeypatch.setattr("hf_specgen.drafters.dels.shortlist.SHORTLIST", 1000)  # release 0.1 fused every token
    model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1 / "model")
    source, _, head = name.partition(" with ")
    drafter = load_drafter(model, VERSION_1 / source, budget=8, **({"local_head": VERSION_1 / head} if head else {}))
    drafts = [one.trees[0].tokens for one in offered(model, drafter).rounds[1:4]]
    assert drafts == json.loads((VERSION_1 / "drafts.json").read_text())[name]


def rewrite(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def truncate(file, size):
    file.write_bytes(file.read_bytes()[:size])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: truncate(folder / "drafter.safetensors", -1), "truncated"),
        (lambda folder: (folder / "drafter.safetensors").unlink(), "missing"),
        (lambda folder: truncate(folder / "config.json", 9), "missing or incomplete"),
        (lambda folder: rewrite(folder, format_version=2), "upgrade hf_specgen"),
        (lambda folder: rewrite(folder, options=None), "no valid options"),
        (lambda folder: rewrite(folder, training=[1]), "no valid training"),
    ],
)
def test_a_damaged_or_newer_drafter(llama, saved, damage, words):
    damage(saved)
    with pytest.raises(ValueError, match=words) as error:
        load_drafter(llama, saved)
    assert_one_sentence(error)


def test_only_the_same_model_its_casts_and_its_fine_tunes_are_accepted(llama, saved):
    with pytest.raises(ValueError, match=r"made for .*layers 4.* this is .*layers 2"):
        load_drafter(tiny_model(num_hidden_layers=2), saved)
    with pytest.raises(ValueError, match="other weights"):
        load_drafter(tiny_model(seed=1), saved)
    tuned = copy.deepcopy(llama)
    tuned.get_input_embeddings().weight.data += 0.02
    assert load_drafter(tuned.bfloat16(), saved, budget=1).contents().tensors["predictions.tokens"].numel()


def test_saving_replaces_only_when_asked_and_keeps_the_users_words(llama, saved):
    card = saved / "README.md"
    assert "speculative-decoding" in ModelCard.load(card).data.tags
    card.write_text(mine := card.read_text() + "\nMy own notes.\n")
    before = (saved / "drafter.safetensors").read_bytes()
    drafter = load_drafter(llama, budget=2)
    with pytest.raises(FileExistsError, match="overwrite"):
        drafter.save_pretrained(saved)
    assert (saved / "drafter.safetensors").read_bytes() == before
    drafter.save_pretrained(saved, overwrite=True)
    assert (saved / "drafter.safetensors").read_bytes() != before
    assert card.read_text() == mine


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8-sig", "gb18030", "utf-16", "utf-16-be"])
def test_a_card_in_any_encoding_keeps_its_text(llama, tmp_path, encoding):
    (card := tmp_path / "README.md").write_bytes(mine := "Café notes\r\n".encode(encoding))
    for _ in range(2):
        load_drafter(llama, budget=2).save_pretrained(tmp_path, overwrite=True)
    assert card.read_bytes().startswith(mine)
    assert card.read_text(encoding).count("# A drafter") == (0 if "16" in encoding else 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        pytest.param("[" * 10**6, "limit of 64 levels", id="past the parser's limit"),
        pytest.param('{"a":' * 65 + "1" + "}" * 65, "limit of 64 levels", id="past our limit"),
        pytest.param(" " * (2**24 + 1), "limit of 16 MiB", id="huge"),
    ],
)
def test_a_config_past_the_limits_is_refused_and_can_be_replaced(llama, saved, content, words):
    (saved / "config.json").write_text(content)
    for load in (lambda: load_drafter(llama, saved), lambda: load_model(saved), lambda: load_tokenizer(saved)):
        with pytest.raises(ValueError, match=f"config.json.* {words}") as error:
            load()
        assert_one_sentence(error)
    load_drafter(llama, budget=2).save_pretrained(saved, overwrite=True)
    assert load_drafter(llama, saved, budget=2).contents().method == "retrieval"


@pytest.mark.parametrize("name", ["config.json", "adapter_config.json"])
def test_other_work_is_never_overwritten(llama, tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(FileExistsError, match="other work"):
        load_drafter(llama, budget=2).save_pretrained(tmp_path, overwrite=True)


def test_a_models_folder_is_never_overwritten(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="holds a model"):
        load_drafter(llama, budget=2).save_pretrained(tmp_path, overwrite=True)
    with pytest.raises(ValueError, match="its own `save_pretrained`"):
        load_drafter(llama, llama, budget=2).save_pretrained(tmp_path / "other")

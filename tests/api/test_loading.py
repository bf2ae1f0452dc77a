import re
import socket
import time

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import constants

from hf_specgen import load_drafter

from ..support.tiny import random_prompts, tiny_model


def assert_one_sentence(error):
    text = str(error.value)
    assert text.endswith(".")
    assert not re.search(r"\n|\. [A-Z]", text), text


@pytest.mark.parametrize(
    ("arguments", "kind", "words"),
    [
        *[({"budget": bad}, ValueError, "from 1 to 256") for bad in (0, -3, 2.5, "8", True, 257)],
        ({"shape": "bush"}, ValueError, "'tree' or 'chain'"),
        ({"kernels": "no"}, ValueError, "True or False"),
        ({"kernels": False, "prepack": True}, ValueError, "cannot go with"),
        ({"capacity": 0}, ValueError, "capacity"),
        ({"budgte": 4}, TypeError, "Unknown option 'budgte'.*takes budget"),
        ({"source": "retreival"}, ValueError, "Unknown source 'retreival'"),
        ({"source": "magic", "local_files_only": True}, ValueError, "Unknown source 'magic'"),
        ({"source": "owner/model", "dtype": "float23"}, ValueError, "`dtype` must be"),
        ({"source": tiny_model(), "assistant_tokenizer": "gpt2"}, TypeError, "loaded tokenizer"),
        ({"source": tiny_model().to("meta")}, ValueError, "meta device"),
        ({"source": 3}, TypeError, "`source` must be"),
        ({"source": "./no/such/folder"}, FileNotFoundError, "no folder"),
        ({"source": __file__}, NotADirectoryError, "is a file"),
        ({"source": "nobody/nothing", "local_files_only": True}, OSError, "could not be fetched"),
    ],
)
def test_bad_arguments_get_one_clear_sentence(llama, arguments, kind, words):
    with pytest.raises(kind, match=words) as error:
        load_drafter(llama, **arguments)
    assert_one_sentence(error)


def test_an_unreachable_hub_is_asked_only_once(llama, monkeypatch):
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{unanswered.getsockname()[1]}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/{revision}/{filename}")
        monkeypatch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited to try again"))
        with pytest.raises(OSError, match="your connection") as error:
            load_drafter(llama, "owner/model")
    assert_one_sentence(error)


def test_the_target_must_be_a_model():
    with pytest.raises(TypeError, match="AutoModelForCausalLM"):
        load_drafter("gpt2")


def test_a_draft_model_from_a_folder(llama, tmp_path):
    llama.save_pretrained(tmp_path)
    drafter = load_drafter(llama, tmp_path, budget=5, shape="chain")
    llama.generate(**random_prompts(), max_new_tokens=21, assistant_model=drafter)
    assert drafter.stats.accepted == drafter.stats.drafted == 16


@pytest.mark.parametrize("damage", ["empty", "truncated", "missing-weight"])
def test_a_damaged_folder(llama, tmp_path, damage):
    file = tmp_path / "model.safetensors"
    if damage != "empty":
        llama.save_pretrained(tmp_path)
    if damage == "truncated":
        file.write_bytes(file.read_bytes()[:5000])
    if damage == "missing-weight":
        weights = safetensors.torch.load(file.read_bytes())
        safetensors.torch.save_file({name: one for name, one in weights.items() if "3.mlp" not in name}, file)
    with pytest.raises((OSError, ValueError), match=re.escape(str(tmp_path))) as error:
        load_drafter(llama, tmp_path)
    assert_one_sentence(error)


def test_another_vocabulary_needs_its_tokenizer(llama):
    with pytest.raises(ValueError, match="pass `tokenizer` and `assistant_tokenizer`"):
        load_drafter(llama, tiny_model(vocab_size=200, eos_token_id=199))


def test_models_that_cannot_draft_are_refused(llama):
    with pytest.raises(ValueError, match="cannot draft"):
        load_drafter(llama, tiny_model("rwkv"))
    with pytest.raises(ValueError, match="encoder-decoder"):
        load_drafter(llama, tiny_model("t5", auto=transformers.AutoModelForSeq2SeqLM))


def test_a_compiled_wrapper_is_looked_through():
    model = torch.compile(tiny_model(), backend="eager")
    drafter = load_drafter(model, budget=4)
    model.generate(**random_prompts(), max_new_tokens=6, assistant_model=drafter)
    assert drafter.stats.drafted > 0

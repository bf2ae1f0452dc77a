import pickle

import pytest
import torch
import transformers

from hf_specgen import load_drafter
from hf_specgen.drafters.copying import documents

from ...checkpoints.test_folder import VERSION_1
from ...support.forced import SIZE, random_text, wide_model, writing
from ...support.networks import network_drafter
from ...support.repeater import Repeater
from ...support.tiny import random_prompts

TEXTS = [random_text(length, seed) for seed, length in enumerate([3000, 200, 20, 0, 20])]
ANSWER = TEXTS[0][500:564] + TEXTS[1][:64]


def copies(drafter):
    return writing(ANSWER, drafter).tokens_per_pass > 8


@pytest.mark.parametrize("make", [load_drafter, Repeater])
def test_they_are_drafted_from_until_reset(make):
    drafter = make(wide_model(), budget=32, remember=False)
    assert not copies(drafter)
    for text in TEXTS:
        drafter.add_documents([text])
    assert [copies(drafter), copies(drafter), copies(pickle.loads(pickle.dumps(drafter)))] == [True] * 3
    drafter.reset()
    assert not copies(drafter)


def test_many_small_additions_leave_few_indexes_to_search():
    drafter = load_drafter(wide_model(), budget=32)
    for seed in range(100):
        drafter.add_documents(torch.tensor(random_text(40, seed)))
    assert (len(drafter.documents), len(drafter.documents.indexes) <= 3) == (4000, True)
    assert all(writing(random_text(40, seed), drafter).passes < 7 for seed in (0, 50, 99))


@pytest.mark.parametrize("method", ["retrieval", "dflash"])
def test_they_are_saved_with_the_drafter(tmp_path, method):
    model = wide_model()
    drafter = load_drafter(model, budget=32) if method == "retrieval" else network_drafter(method, model, taps=[1])
    drafter.add_documents(text for text in TEXTS)
    drafter.save_pretrained(tmp_path)
    assert "holds whole documents" in (tmp_path / "README.md").read_text()
    loaded = load_drafter(model, tmp_path, budget=32)
    loaded.add_documents([[4, 5]])
    loaded.reset()
    assert (len(loaded.documents), copies(loaded)) == (len(drafter.documents), True)


def test_those_of_format_version_1_still_load():
    model = transformers.AutoModelForCausalLM.from_pretrained(VERSION_1 / "model")
    drafter = load_drafter(model, VERSION_1 / "documents", budget=16)
    options = {"max_new_tokens": 30, "assistant_model": drafter, "return_dict_in_generate": True}
    assert len(drafter.documents) == 45
    assert model.generate(**random_prompts(), **options).speculation.passes <= 3


def test_strings_take_the_given_tokenizer_or_the_models_own(saved_llama, llama, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_llama)
    for given in (tokenizer, None):
        drafter = load_drafter(model, budget=4)
        drafter.add_documents("abc", given)
        drafter.add_documents(["de", [5]], given)
        assert drafter.documents.indexes[0].array.tolist() == [
            -1,
            *tokenizer.encode("abc"),
            -1,
            *tokenizer.encode("de"),
            -1,
            5,
            -1,
        ]
    with pytest.raises(ValueError, match="pass `tokenizer`, or token ids"):
        load_drafter(llama, budget=4).add_documents(["abc"])


@pytest.mark.parametrize(
    ("texts", "error", "words"),
    [
        ([[4], [SIZE]], ValueError, f"has the token {SIZE}"),
        ([[4], None], TypeError, "string, or a list or tensor of token ids, not None"),
        ([[0.5]], TypeError, "token ids"),
        ({"a": "b"}, TypeError, "not a dict"),
        ([[4] * 8], ValueError, "at most 10 tokens of documents, and these would make 11"),
    ],
)
def test_a_bad_addition_changes_nothing(monkeypatch, texts, error, words):
    monkeypatch.setattr(documents, "MOST_TOKENS", 10)
    drafter = load_drafter(wide_model(), budget=4)
    drafter.add_documents([[4, 5, 6]])
    with pytest.raises(error, match=words):
        drafter.add_documents(texts)
    assert len(drafter.documents) == 3

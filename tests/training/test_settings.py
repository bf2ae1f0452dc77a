"""The settings, the data and the messages that all recipes share."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate import tracking

from hf_specgen import train
from hf_specgen.runner.exits import Exits
from hf_specgen.training import run, trackers, trainer
from hf_specgen.training.checkpoint import CHECKPOINT
from hf_specgen.training.distil_dflash import DistilDFlash
from hf_specgen.training.fit_local_head import FitLocalHead
from hf_specgen.training.topics import OPENINGS
from hf_specgen.training.writer import Writer

from .test_runs import count_calls, weights

TEXTS = [f"{n}-{n * n}-{n**3}-{n**9}" for n in range(20, 60)]


def batches_of(monkeypatch, recipe):
    batches, loss = [], recipe.loss
    monkeypatch.setattr(recipe, "loss", lambda own, batch: (batches.append(batch), loss(own, batch))[1])
    return batches


def test_each_epoch_takes_every_text_once_and_large_batches_are_accumulated(model_folder, tmp_path, monkeypatch):
    batches, rates, step = batches_of(monkeypatch, DistilDFlash), [], trainer._step
    monkeypatch.setattr(trainer, "_step", lambda *given: (rates.append(given[3]), step(*given))[1])
    train("dflash", model_folder, tmp_path, data=TEXTS, batch_size=6, epochs=3, lr=0.002, max_length=12)
    assert (len(rates), {len(batch) for batch in batches}) == (18, {3})
    assert 0.0018 < max(rates) <= 0.002
    texts = [tuple(text.tokens) for batch in batches for text, _ in batch]
    assert len(set(texts[:36])) == 36
    assert sorted(texts[:36]) == sorted(texts[36:72]) != texts[:36] != texts[36:72]
    assert {len(text) for text in texts} == {12}
    assert "--lr 0.002 --batch-size 6 --epochs 3 --max-length 12" in (tmp_path / "README.md").read_text()


@pytest.mark.slow
def test_states_are_computed_once_if_the_disk_has_room_and_else_in_every_epoch(model_folder, tmp_path, monkeypatch):
    texts, read = [], DistilDFlash.read
    monkeypatch.setattr(DistilDFlash, "read", lambda own, given: (texts.extend(given), read(own, given))[1])
    stored = train("dflash", model_folder, tmp_path / "stored", data=TEXTS)
    once = len(texts)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=1000))
    computed = train("dflash", model_folder, tmp_path / "computed", data=TEXTS)
    assert len(texts) - 2 * once >= 2 * 36
    assert computed["loss"] == pytest.approx(stored["loss"], rel=0.01)


def test_no_step_waits_for_the_device_on_its_own(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_WAITS", 30)
    waits, steps = count_calls(monkeypatch, trainer, "_checked_mean"), count_calls(monkeypatch, trainer, "_step")
    train("dels", model_folder, tmp_path, data=TEXTS)
    assert len(waits) <= 4 < 30 < len(steps)


def test_reading_the_target_never_waits_for_the_device(llama):
    exits, ids = Exits(llama), torch.tensor([[5, 6, 7]])
    with torch.no_grad(), torch.profiler.profile() as profile:
        logits = exits.logits(exits.states(ids, [exits.depth])[0][0])
    assert "aten::_local_scalar_dense" not in {event.name for event in profile.events()}
    torch.testing.assert_close(logits, llama(ids).logits[0])


def test_a_long_prompt_leaves_room_for_its_answer(model_folder, tmp_path, monkeypatch):
    corpora, of = [], run.Corpus.of
    monkeypatch.setattr(run.Corpus, "of", lambda texts: corpora.append(texts) or of(texts))
    train(
        "dels", model_folder, tmp_path, data=[{"prompt": text * 9, "answer": "abcdef"} for text in TEXTS], max_length=32
    )
    assert {(len(text.tokens), text.prompt_length) for text in corpora[0]} == {(32, 25)}


def test_wide_layers_are_trained_by_fused_adamw(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_specgen.training.rotated_adam.LONGEST_AXIS", 8)
    steps = count_calls(monkeypatch, torch, "_fused_adamw_")
    figures = train("dflash", model_folder, tmp_path, data=TEXTS)
    assert steps
    assert figures["loss"]["after"] < figures["loss"]["before"]


def test_a_learning_rate_that_diverges_is_named(model_folder, tmp_path):
    with pytest.raises(ValueError, match="lower `lr`"):
        train("dflash", model_folder, tmp_path, data=TEXTS, lr=1e30)


def test_a_list_and_a_data_set_give_what_their_file_gives(model_folder, tmp_path, caplog):
    datasets = pytest.importorskip("datasets")
    records = [{"prompt": text, "answer": text[::-1]} for text in TEXTS[:12]]
    (tmp_path / "data.json").write_text(json.dumps(records))
    sources = {"file": tmp_path / "data.json", "list": records, "set": datasets.Dataset.from_list(records)}
    for name, data in sources.items():
        train("dels", model_folder, tmp_path / name, data=data, head="markov")
        torch.testing.assert_close(weights(tmp_path / name), weights(tmp_path / "file"), atol=0, rtol=0)
    assert "of the 300,000 asked for, since the data gives no more" in caplog.text
    for data, words in [
        (datasets.DatasetDict(train=sources["set"]), "pass one of them"),
        ({"prompt": "Hi"}, "not a dict"),
        ([], "holds no prompts"),
        ([records[0], 7], "item 1, has"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            train("dels", model_folder, tmp_path / "none", data=data)


def test_a_tracker_gets_the_loss_and_the_figures_and_a_pipe_gets_lines(model_folder, tmp_path, monkeypatch, capsys):
    logged = []

    class Tracker(tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "tensorboard", False, None

        def __init__(self, *_):
            super().__init__()

        def log(self, values, step):
            logged.append((step, values))

    monkeypatch.setitem(tracking.LOGGER_TYPE_TO_CLASS, "tensorboard", Tracker)
    monkeypatch.setattr(trackers, "get_available_trackers", list)
    with pytest.raises(ValueError, match="pip install tensorboard"):
        train("dels", model_folder, tmp_path, data=TEXTS, report_to="tensorboard")
    for module in (tracking, trackers):
        monkeypatch.setattr(module, "get_available_trackers", lambda: [tracking.LoggerType.TENSORBOARD])
    figures = train("dels", model_folder, tmp_path, data=TEXTS, report_to="tensorboard")
    assert logged[0][1]["loss"] > logged[-2][1]["loss"]
    assert logged[-1][1] == {f"held-out {name}": figure["after"] for name, figure in figures.items()}
    assert "\nTraining: 100% after" in capsys.readouterr().err


def test_the_model_writes_every_kind_of_prompt_within_the_lengths(model_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    torch.manual_seed(0)
    texts = Writer(transformers.AutoModelForCausalLM.from_pretrained(model_folder), tokenizer, 5, 200).texts(80)
    assert max(len(text.tokens) - text.prompt_length for text in texts) == 5
    prompts = [tokenizer.decode(text.tokens[: text.prompt_length]) for text in texts]
    for words in [
        *(openings for _, openings in OPENINGS.values()),
        ["Summarize", "summary"],
        ["Question:", "Context:"],
    ]:
        assert any(one and one.replace(" ", "") in prompt for one in words for prompt in prompts), words


@pytest.mark.parametrize(("method", "recipe"), [("dflash", DistilDFlash), ("dels", FitLocalHead)])
def test_a_run_that_release_0_1_left_goes_on_from_its_weights(tmp_path, tokenizer, monkeypatch, method, recipe):
    """The release was stopped after its last step, and `finished` holds what it then went on to save."""
    saved = Path(__file__).parent / "version_1"
    folder = shutil.copytree(saved / method, tmp_path / "out")
    steps = count_calls(monkeypatch, recipe, "loss")
    options = {"tokenizer": tokenizer, "data": [f"{n}-{n**3}" for n in range(20, 26)]}
    train(method, saved / "model", folder, **options)
    assert not steps
    assert not (folder / CHECKPOINT).exists()
    torch.testing.assert_close(weights(folder), weights(saved / "finished" / method), atol=1e-3, rtol=0.02)

    state = torch.load(
        path := shutil.copytree(saved / method, tmp_path / "half") / CHECKPOINT / "trainer.pt", weights_only=True
    )
    torch.save({**state, "step": 8, "progress": 0.5}, path)
    train(method, saved / "model", tmp_path / "half", **options)
    assert 8 <= len(steps) < 16

"""A run that is stopped, or whose files are damaged, loses as little as it can."""

import io
import os
import shutil
from itertools import count
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import transformers

from hf_specgen import train
from hf_specgen.cli import main
from hf_specgen.hf.pretrained import load_model
from hf_specgen.training import calibration, run, warm_tables
from hf_specgen.training.checkpoint import CHECKPOINT
from hf_specgen.training.fit_local_head import FitLocalHead
from hf_specgen.training.layerskip import LayerSkip
from hf_specgen.training.warm_tables import WarmTables

from ..support.disk import DISK_FULL, contents, failing, killed_states
from .test_runs import count_calls

LAYERSKIP = ("echo", "--layerskip", "--full")


def flipped(content):
    """Changes bytes among the values, and leaves the file's structure whole."""
    start = len(content) * 2 // 3
    return content[:start] + bytes(byte ^ 1 for byte in content[start : start + 64]) + content[start + 64 :]


def other_archive(_):
    torch.save([1], buffer := io.BytesIO())
    return buffer.getvalue()


DAMAGES = {
    "empty": lambda _: b"",
    "truncated": lambda content: content[:-9],
    "garbage": lambda _: b"\xff\x00" * 50,
    "a list": lambda _: b"[1]",
    "flipped bits": flipped,
    "other tensors": lambda _: safetensors.torch.save({"other": torch.zeros(1)}),
    "other archive": other_archive,
    "missing": None,
    "a folder": None,
}


@pytest.fixture(params=[pytest.param(["empty"], id="empty"), pytest.param(DAMAGES, id="all", marks=pytest.mark.slow)])
def kinds(request):
    return request.param


def damage(path, kind):
    content = path.read_bytes()
    path.unlink()
    if kind == "a folder":
        path.mkdir()
    elif kind != "missing":
        path.write_bytes(DAMAGES[kind](content))


@pytest.fixture
def command(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(calibration, "CALIBRATION_PROMPTS", 1)
    (data := tmp_path / "texts.txt").write_text("\n".join(f"{n}-{n * n}-{n**9}" for n in range(20, 32)))
    places = ["--model", str(model_folder), "--data", str(data)]
    return lambda output, *words: main(["train", *words, *places, "--output", str(output)])


def stopped_before_saving(command, folder, kind, *words):
    with pytest.MonkeyPatch.context() as patch:
        count_calls(patch, kind, "save", fail_at=1)
        assert command(folder, *words) == 130
    return folder


def weights(folder):
    return (folder / "drafter.safetensors").read_bytes()


@pytest.mark.slow
def test_a_run_killed_at_any_step_is_finished_by_the_same_command(command, tmp_path):
    folder = tmp_path / "out"
    states = killed_states(folder, lambda: command(folder, "retrieval"))
    assert len(states) > 20
    for state in states:
        had_finished = (state / "config.json").exists() and not (state / CHECKPOINT).exists()
        assert command(state, "retrieval") == (2 if had_finished else 0)
        assert (weights(state), sorted(os.listdir(state))) == (weights(folder), sorted(os.listdir(folder)))


@pytest.mark.slow
def test_a_disk_that_fills_at_any_step_is_named_and_the_run_resumes(command, tmp_path, capsys):
    command(tmp_path / "unbroken", "retrieval")
    for step in count():
        with failing(step, DISK_FULL, is_lasting=True) as faults:
            status = command(folder := tmp_path / str(step), "retrieval")
        if not faults:
            break
        if status:
            message = capsys.readouterr().err.splitlines()[-1]
            assert (status, ".tmp" in message) == (2, False)
            assert message.startswith(f"hf-specgen: Cannot write '{folder}")
            assert command(folder, "retrieval") == 0
        assert weights(folder) == weights(tmp_path / "unbroken")
    assert step > 30


@pytest.mark.parametrize(
    ("name", "texts"),
    [("texts.safetensors", 0), ("training/000000.safetensors", 8), ("training/000001.safetensors", 3)],
)
def test_only_the_damaged_part_is_made_again(command, tmp_path, monkeypatch, kinds, name, texts):
    stopped = stopped_before_saving(command, tmp_path / "stopped", WarmTables, "retrieval")
    (stopped / CHECKPOINT / "progress.json").touch()  # once training has started, no new texts are read
    command(tmp_path / "unbroken", "retrieval")
    reads = count_calls(monkeypatch, warm_tables, "observations_in")
    for kind in kinds:
        damage((folder := shutil.copytree(stopped, tmp_path / kind)) / CHECKPOINT / name, kind)
        reads.clear()
        assert command(folder, "retrieval") == 0
        assert (len(reads), weights(folder)) == (texts, weights(tmp_path / "unbroken")), kind


def test_work_on_other_texts_is_not_resumed(command, tmp_path, monkeypatch):
    folder = stopped_before_saving(command, tmp_path / "out", WarmTables, "retrieval")
    damage(folder / CHECKPOINT / "texts.safetensors", "empty")
    next((folder / CHECKPOINT).glob("texts-*")).rename(folder / CHECKPOINT / "texts-other")
    reads = count_calls(monkeypatch, warm_tables, "observations_in")
    assert (command(folder, "retrieval"), len(reads)) == (0, 11)


@pytest.mark.parametrize(
    "name", ["progress.json", pytest.param("step-*/*.bin", marks=pytest.mark.slow), "step-*/model*"]
)
@pytest.mark.slow
def test_a_damaged_trainer_state_is_trained_again(command, tmp_path, kinds, name):
    stopped = stopped_before_saving(command, tmp_path / "stopped", FitLocalHead, "dels")
    command(tmp_path / "unbroken", "dels")
    for kind in kinds:
        damage(next(((folder := shutil.copytree(stopped, tmp_path / kind)) / CHECKPOINT).glob(name)), kind)
        assert command(folder, "dels") == 0
        assert weights(folder) == weights(tmp_path / "unbroken"), kind


def test_damaged_settings_are_named_and_overwrite_gets_past_them(command, tmp_path, capsys, kinds):
    stopped = stopped_before_saving(command, tmp_path / "stopped", WarmTables, "retrieval")
    for kind in kinds:
        damage(path := shutil.copytree(stopped, tmp_path / kind) / CHECKPOINT / "settings.json", kind)
        assert command(tmp_path / kind, "retrieval") == 2
        assert f"'{path}' is missing or damaged" in capsys.readouterr().err
        assert command(tmp_path / kind, "retrieval", "--overwrite") == 0


def test_a_resumed_run_does_not_replace_a_drafter_that_was_saved_in_between(command, tmp_path):
    folder = stopped_before_saving(command, tmp_path / "out", WarmTables, "retrieval")
    command(tmp_path / "other", "retrieval", "--seed", "1")
    before = contents(shutil.copytree(tmp_path / "other", folder, dirs_exist_ok=True))
    assert (command(folder, "retrieval"), contents(folder)) == (2, before)


def test_a_tuned_model_that_cannot_be_saved_is_not_trained_again(command, tmp_path, monkeypatch, capsys):
    def full(*_):
        raise safetensors.SafetensorError("Error while serializing: I/O error: No space left on device (os error 28)")

    (folder := tmp_path / "out").mkdir()
    (folder / "README.md").write_bytes(mine := "Café notes".encode("cp1252"))
    with monkeypatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "save_pretrained", full)
        assert command(folder, *LAYERSKIP) == 2
    assert f"hf-specgen: Cannot write '{folder}' (No space left on device)" in capsys.readouterr().err
    steps = count_calls(monkeypatch, LayerSkip, "loss")
    assert (command(folder, *LAYERSKIP), steps) == (0, [])
    assert (folder / "README.md").read_bytes().startswith(mine)


@pytest.mark.slow
def test_a_tuned_model_killed_while_it_replaces_another_loads_as_one_of_them(command, tmp_path):
    def loaded(folder):
        model = load_model(folder)
        return model.config.hf_specgen_run, model.lm_head.weight.sum().item()

    command(folder := tmp_path / "out", *LAYERSKIP)
    old, words = loaded(folder), (*LAYERSKIP, "--seed", "1", "--overwrite")
    stopped_before_saving(command, folder, LayerSkip, *words)
    states = killed_states(folder, lambda: command(folder, *words))
    assert list(dict.fromkeys(map(loaded, states))) == [old, loaded(folder)]


@pytest.mark.slow
def test_a_tuned_model_replaces_an_earlier_ones_shards_and_templates(model_folder, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tools": "a template in a subfolder"}
    options = {"tokenizer": tokenizer, "layerskip": True, "full": True, "tokens": 100, "overwrite": True}
    train("echo", model_folder, tmp_path, **options)
    files = contents(tmp_path).keys()
    (tmp_path / "model-00001-of-00002.safetensors").touch()
    train("echo", model_folder, tmp_path, **options)
    assert contents(tmp_path).keys() == files


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        ("README.md", "mkdir", ["retrieval"]),
        ("drafter.safetensors", "mkdir", ["retrieval", "--overwrite"]),
        ("tokenizer.json", "touch", [*LAYERSKIP, "--overwrite"]),
    ],
)
def test_what_is_in_the_way_is_named_before_any_work(command, tmp_path, monkeypatch, capsys, name, make, words):
    (folder := tmp_path / "out").mkdir()
    getattr(folder / name, make)()
    gathered = count_calls(monkeypatch, run, "gather_texts")
    assert (command(folder, *words), gathered, os.listdir(folder)) == (2, [], [name])
    assert f"'{folder / name}'" in capsys.readouterr().err


def test_a_tuned_model_needs_room_before_any_work(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=10))
    gathered = count_calls(monkeypatch, run, "gather_texts")
    assert (command(tmp_path / "out", *LAYERSKIP), gathered) == (2, [])
    assert f"MB in '{tmp_path / 'out'}'" in capsys.readouterr().err

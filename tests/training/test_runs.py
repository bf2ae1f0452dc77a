import json
import os
import socket
import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from accelerate.state import is_initialized

from hf_specgen import load_drafter, train
from hf_specgen.training import checkpoint, target_states, trainer
from hf_specgen.training.corpus import Corpus
from hf_specgen.training.distil_dflash import DistilDFlash
from hf_specgen.training.distil_exit import DistilExit
from hf_specgen.training.texts import Text, Texts
from hf_specgen.training.writer import Writer

from ..support.networks import network_drafter
from ..support.tiny import tiny_model


def weights(folder):
    return safetensors.torch.load_file(folder / "drafter.safetensors")


def count_calls(monkeypatch, owner, name, fail_at=None):
    calls, original = [], getattr(owner, name)

    def counted(*arguments, **keywords):
        calls.append(1)
        if len(calls) == fail_at:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(("stage", "fail_at"), [("read", 3), ("loss", 9)])
@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(model_folder, tmp_path, monkeypatch, stage, fail_at):
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(target_states, "STORED_TOGETHER", 4)
    with monkeypatch.context() as patch:
        unbroken = count_calls(patch, DistilExit, stage)
        train("echo", model_folder, tmp_path / "unbroken", tokens=1500)
    calls = count_calls(monkeypatch, DistilExit, stage, fail_at)
    with pytest.raises(KeyboardInterrupt):
        train("echo", model_folder, tmp_path / "killed", tokens=1500)
    with pytest.raises(FileExistsError, match="unfinished run with another seed"):
        train("echo", model_folder, tmp_path / "killed", tokens=1500, seed=1)
    train("echo", model_folder, tmp_path / "killed", tokens=1500)
    assert len(calls) <= len(unbroken) + 2
    torch.testing.assert_close(weights(tmp_path / "killed"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.slow
def test_written_text_is_reused_by_other_runs_on_the_same_model(model_folder, tmp_path, monkeypatch):
    batches = count_calls(monkeypatch, Writer, "texts")
    train("retrieval", model_folder, tmp_path / "a", tokens=100, seed=77)
    train("echo", model_folder, tmp_path / "b", tokens=100, seed=77)
    assert len(batches) == 1
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model.model.layers[2].mlp.up_proj.weight.data *= 1.01
    train("retrieval", model, tmp_path / "c", tokens=100, seed=77)
    assert len(batches) == 2


def test_the_time_limit_ends_every_stage_and_leaves_a_drafter(model_folder, tmp_path, monkeypatch):
    seconds = iter(range(10**6))
    for module in ("run", "job", "trainer"):
        monkeypatch.setattr(f"hf_specgen.training.{module}.monotonic", lambda: next(seconds))
    monkeypatch.setattr("hf_specgen.training.corpus.LARGEST_SHARD", 4)
    steps = count_calls(monkeypatch, DistilExit, "loss")
    train("echo", model_folder, tmp_path, tokens=10**9, minutes=0.5, seed=5)
    assert 1 <= len(steps) < 16
    assert next(seconds) < 40
    assert load_drafter(transformers.AutoModelForCausalLM.from_pretrained(model_folder), tmp_path, budget=2).exit_layer


def test_held_out_prompts_are_never_trained_on():
    corpus = Corpus.of(Texts.of(Text([1, 2, 3 + index % 20, index], 3) for index in range(60)))
    assert len(corpus.held_out) == 6
    assert not {text.tokens[2] for text in corpus.held_out} & {text.tokens[2] for text in corpus.training}


def train_in_two_processes(*words):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    launch = ["--multi_gpu", "--num_processes", "2", "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    done = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *launch, "-m", "hf_specgen", "train", *words],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
def test_two_processes_resume_a_run_of_one_and_match_it_in_held_out_loss(model_folder, tmp_path, monkeypatch):
    """One process accumulates two passes for each step, and two processes take one each."""
    (data := tmp_path / "texts.txt").write_text("\n".join(f"{n}-{n * n}-{n**3}-{n**9}" for n in range(80)))
    options = {"data": data, "batch_size": 8, "epochs": 4}
    alone = train("dflash", model_folder, tmp_path / "one", **options)["loss"]
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    count_calls(monkeypatch, DistilDFlash, "loss", fail_at=7)
    with pytest.raises(KeyboardInterrupt):
        train("dflash", model_folder, tmp_path / "two", **options)
    places = ["--model", model_folder, "--output", tmp_path / "two", "--data", data]
    done = train_in_two_processes("dflash", *places, "--batch-size", "8", "--epochs", "4")
    shared = json.loads((tmp_path / "two" / "config.json").read_text())["training"]["held_out"]["loss"]
    assert shared == pytest.approx(alone, rel=0.01)
    assert alone["after"] < 0.7 * alone["before"]
    assert [line[:13] for line in done.stderr.splitlines() if line.startswith("Training:")] == [
        "Training: 8% ",
        "Training: 100",
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "more"),
    [
        ("echo", []),
        ("retrieval", []),
        ("echo", ["--layerskip"]),
        ("dels", ["--dflash", "DFLASH"]),
    ],
)
def test_two_cpu_processes_under_accelerate_launch(model_folder, tmp_path, method, more):
    if "DFLASH" in more:
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
        network_drafter("dflash", model, list(range(4, 90)), taps=[2], budget=2).save_pretrained(tmp_path / "dflash")
        more = ["--dflash", tmp_path / "dflash"]
    (tmp_path / "texts.txt").write_text("\n".join(f"{n}-{n * n}-{n**3}-{n**9}" for n in range(60)))
    command = [method, "--model", model_folder, "--output", tmp_path / "out", "--data", tmp_path / "texts.txt"]
    done = train_in_two_processes(*command, *more)
    assert done.stdout.count("Saved") == 1
    assert "by 2 processes" in (tmp_path / "out" / "README.md").read_text()
    assert not (tmp_path / "out" / checkpoint.CHECKPOINT).exists()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"method": "eagle"}, "one of retrieval, echo"),
        ({"minutes": 0}, "`minutes`"),
        ({"tokens": 1.5}, "`tokens`"),
        ({"method": "retrieval", "layerskip": True}, "belongs to the method echo"),
        ({"exit_layer": 4}, "run late"),
        ({"data": "nowhere.csv"}, "Cannot read"),
        ({"model": tiny_model()}, "pass `tokenizer`"),
        ({"model": tiny_model("t5", auto=transformers.AutoModelForSeq2SeqLM)}, "decoder-only"),
    ],
)
def test_bad_requests_are_refused_before_anything_is_written(model_folder, tmp_path, arguments, words):
    with pytest.raises((ValueError, OSError), match=words):
        train(**{"method": "echo", "model": model_folder, "output": tmp_path / "out", **arguments})
    assert not (tmp_path / "out").exists()


def test_no_run_overwrites_unasked_or_writes_over_its_model(model_folder, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "hf_specgen"}))
    with pytest.raises(FileExistsError, match="overwrite"):
        train("retrieval", model_folder, tmp_path)
    with pytest.raises(ValueError, match="own folder"):
        train("echo", model_folder, model_folder, layerskip=True, overwrite=True)
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(FileExistsError, match="other work"):
        train("echo", model_folder, tmp_path, layerskip=True, overwrite=True)


def test_layerskip_refuses_at_once_a_model_that_it_could_not_save(model_folder, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    model.generation_config.temperature = 0.6
    with pytest.raises(ValueError, match="generation_config"):
        train("echo", model, tmp_path, layerskip=True)
    with pytest.raises(ValueError, match="merge_and_unload"):
        train("echo", peft.get_peft_model(model, peft.LoraConfig()), tmp_path, layerskip=True)


@pytest.mark.slow
def test_a_run_in_inference_mode_without_a_cache_leaves_no_global_state(model_folder, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("HF_SPECGEN_CACHE", str(tmp_path / "file"))
    with torch.inference_mode():
        assert train("echo", model_folder, tmp_path / "out", tokens=100)
    assert not is_initialized()


def test_texts_that_share_a_long_prefix_are_told_apart():
    corpus = Corpus.of(Texts.of(Text([7] * 80 + [index, 1, 2], 64) for index in range(10)))
    assert (len(corpus.training), len(corpus.held_out), corpus.shared_prefix) == (9, 1, 79)

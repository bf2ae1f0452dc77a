import json
import re
import sys
from types import SimpleNamespace

import pytest
import torch

from hf_specgen.bench import profile
from hf_specgen.cli import main
from hf_specgen.kernels.cpu import host, limits


@pytest.fixture(scope="module")
def folder(saved_llama):
    (saved_llama / "prompts.txt").write_text("Hello\n")
    (saved_llama / "tiny.gguf").write_bytes(b"GGUF")
    return saved_llama


@pytest.fixture
def bench(folder):
    options = ["--prompts", str(folder / "prompts.txt"), "--max-new-tokens", "9", "--methods", "plain"]
    return ["bench", "--model", str(folder), *options, "--llama-cpp"]


def test_llama_cpp_gets_the_same_tokens_and_threads(bench, folder, llama, tmp_path, monkeypatch):
    """Building it takes minutes, so a stand-in with its interface answers."""
    calls = []

    class Llama:
        def __init__(self, _path, **options):
            calls.append(options)

        def generate(self, tokens, **_):
            assert calls[-1] == "reset"
            calls.append(tokens)
            while True:
                tokens = [*tokens, llama.forward(torch.tensor([tokens])).logits[0, -1].argmax().item()]
                yield tokens[-1]

        n_vocab = staticmethod(lambda: llama.config.vocab_size)
        reset = staticmethod(lambda: calls.append("reset"))
        set_seed = staticmethod(lambda _: None)

    monkeypatch.setitem(sys.modules, "llama_cpp", SimpleNamespace(Llama=Llama))
    assert main([*bench, str(folder / "tiny.gguf"), "--json", str(tmp_path / "out.json")]) == 0
    row = json.loads((tmp_path / "out.json").read_text())["overall"]["llama.cpp tiny"]
    assert (row["tokens"], row["equal"], row["tokens_per_pass"]) == (9, 1, 1)
    assert calls[0]["n_threads"] == calls[0]["n_threads_batch"] == torch.get_num_threads()
    assert calls[0]["n_ctx"] >= len(calls[-1]) + 9


@pytest.mark.parametrize(
    ("file", "more", "cause"),
    [
        ("none.gguf", [], "no file"),
        ("prompts.txt", [], "not a GGUF file"),
        ("tiny.gguf", [], "needs llama-cpp-python"),
        ("tiny.gguf", ["--batch-size", "2"], "--batch-size 1"),
    ],
)
def test_llama_cpp_is_refused_early(bench, folder, monkeypatch, capsys, file, more, cause):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert main([*bench, str(folder / file), *more]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.skipif(host.vector_lanes() is None, reason="the CPU kernels need AVX2 or NEON")
def test_the_profile_accounts_for_every_part(folder, monkeypatch, capsys):
    monkeypatch.setattr(limits, "STEPS", 10_000)
    profiles, measure = [], profile.profile_passes
    monkeypatch.setattr(profile, "profile_passes", lambda *given: profiles.append(measure(*given)) or profiles[0])
    assert main(["profile", "--model", str(folder), "--context", "20", "--max-new-tokens", "4"]) == 0
    printed = capsys.readouterr().out
    for name, seconds in {**profiles[0].parts[1], "whole pass": profiles[0].passes[1]}.items():
        assert seconds > 0
        assert re.search(rf"{name} +{1000 * seconds:.1f} +[\d.]+ +[\d.]+", printed)
    assert re.search(r"[\d.]+ GB/s from memory, \d+ GFLOP/s in float32", printed)
    assert 0 < float(re.search(r"bookkeeping: ([\d.]+)%", printed)[1]) < 100
    assert main(["profile", "--model", str(folder), "--context", "9999"]) == 2

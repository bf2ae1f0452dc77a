import copy
import subprocess
import sys
from pathlib import Path

import pytest

import hf_specgen
from hf_specgen.cli import main

from .support import MASK, masked_model, plainly, unmask


@pytest.fixture(scope="module")
def saved(tmp_path_factory, tokenizer):
    folder, tokenizer = tmp_path_factory.mktemp("masked"), copy.deepcopy(tokenizer)
    tokenizer.mask_token = tokenizer.convert_ids_to_tokens(MASK)
    masked_model().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def command(folder, *options):
    return main(["generate-diffusion", "--model", str(folder), "--max-new-tokens", "12", "--no-kernels", *options])


def test_the_command_streams_and_says_what_is_approximate(saved, tokenizer, capsys):
    assert command(saved, "--depth", "3", "ABC") == 0
    assert "approximate" in capsys.readouterr().err
    assert command(saved, "--exact", "ABC") == 0
    text = unmask(plainly(masked_model()), tokenizer("ABC", return_tensors="pt").input_ids, 12)[0][0, 3:]
    out, err = capsys.readouterr()
    assert (out, err.split()[-1]) == (tokenizer.decode(text, skip_special_tokens=True) + "\n", "exact")


def test_the_command_refuses_a_causal_model(saved_llama, capsys):
    assert command(saved_llama, "ABC") == 2
    out, err = capsys.readouterr()
    assert (out, "is causal" in err) == ("", True)


def test_the_mask_token_comes_from_the_saved_tokenizer(saved, tokenizer):
    model, ids = type(masked_model()).from_pretrained(saved), tokenizer("ABC", return_tensors="pt").input_ids
    output = hf_specgen.generate_diffusion(model, ids, max_new_tokens=12, depth=0, kernels=False)
    assert output.sequences.equal(unmask(plainly(model), ids, 12)[0])


@pytest.mark.slow
def test_the_example_tunes_a_model_that_the_command_runs(tmp_path, capsys):
    script = Path(__file__).parents[2] / "examples" / "tasks" / "tune_diffusion.py"
    subprocess.run([sys.executable, script, tmp_path / "model", "--small", "--minutes", "0.02"], check=True)
    assert command(tmp_path / "model", "Ada has 12 eggs and finds 7 more.") == 0
    assert "tokens per pass" in capsys.readouterr().err

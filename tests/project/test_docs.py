"""The manual and the examples: Python runs, commands parse, and links lead somewhere."""

import re
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from hf_specgen.cli import build_parser

from ..checkpoints.test_hub import hub  # noqa: F401

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "examples" / "space" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
SCRIPTS = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("examples/methods/*.py")])


def blocks(page, language):
    found = re.findall(rf"(<!-- not run.*?-->\n)?```{language}\n(.*?)```", page.read_text(), re.DOTALL)
    return [code for excuse, code in found if not excuse]


def each(name, paths, quick=None):
    """If one file is named as `quick`, the others are slow tests."""
    marks = {path: [] if quick in (None, path.name) else pytest.mark.slow for path in paths}
    return pytest.mark.parametrize(
        name, [pytest.param(path, marks=marks[path], id=str(path.relative_to(ROOT))) for path in paths]
    )


@pytest.mark.real
@each("script", SCRIPTS, quick="quick_start.py")
def test_examples_run(script, capsys):
    runpy.run_path(str(script))
    assert float(re.search(r"([\d.]+) tokens per pass", capsys.readouterr().out)[1]) >= 1


@pytest.mark.real
@pytest.mark.slow
def test_the_whisper_example_runs(tmp_path, monkeypatch, capsys):
    """A tone stands in for what ffmpeg would read."""
    tone = np.sin(np.arange(48000, dtype=np.float32) / 18) / 4
    monkeypatch.setattr("transformers.pipelines.automatic_speech_recognition.ffmpeg_read", lambda *_: tone)
    (tmp_path / "tone.wav").touch()
    runpy.run_path(str(ROOT / "examples/speech/transcribe.py"))["main"](
        str(tmp_path / "tone.wav"), "openai/whisper-tiny"
    )
    assert float(re.search(r"([\d.]+) tokens per pass", capsys.readouterr().out)[1]) >= 1


@pytest.fixture(scope="module")
def prelude():
    exec(*blocks(ROOT / "docs" / "choosing.md", "python"), names := {})
    names["model"].generation_config.max_new_tokens = 4
    return names


@pytest.mark.real
@each("page", [page for page in PAGES if blocks(page, "python") and page.name != "choosing.md"], quick="README.md")
def test_python_runs(page, prelude, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    Path("text.txt").write_text("\n".join(f"Line {number} of a short text." for number in range(10)))
    names = dict(prelude)
    for code in blocks(page, "python"):
        if "push_to_hub" in code:
            request.getfixturevalue("hub")
        exec(code.replace("minutes=20", "data='text.txt'").replace("max_new_tokens=256", "max_new_tokens=4"), names)


@each("page", [page for page in PAGES if any("hf-specgen " in code for code in blocks(page, "sh"))])
def test_commands_parse(page, tmp_path):
    """A shell expands them. It finds no program, so none runs."""
    stand_ins = r"""hf-specgen() { printf '%s\t' "$@"; echo; }; command_not_found_handle() { :; }"""
    command = [shutil.which("bash"), "-euc", "\n".join([stand_ins, *blocks(page, "sh")])]
    done = subprocess.run(
        command, env={"PATH": str(tmp_path)}, cwd=tmp_path, capture_output=True, text=True, check=True
    )
    for line in done.stdout.splitlines():
        assert build_parser().parse_args(line.split("\t")[:-1]).run


@each("page", PAGES)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings], path

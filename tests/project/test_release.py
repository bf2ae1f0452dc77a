"""The package as it is installed: from a wheel that was built from the source archive, and outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import hf_specgen
from hf_specgen.hf.versions import NEWEST, OLDEST, check_release

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **environment}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.mark.slow
def test_the_wheel_holds_the_whole_package_and_runs(tmp_path, saved_llama):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "hf_specgen", source / "hf_specgen", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", "MANIFEST.in"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", site, wheel, cwd=tmp_path)

    def files(folder):
        return {path.relative_to(folder) for path in (folder / "hf_specgen").rglob("*")}

    assert files(site) == files(source) >= {Path("hf_specgen/py.typed")}
    command = [site / "bin" / "hf-specgen", "generate", "--model", saved_llama, "--no-kernels", "--budget", "4", "abc"]
    assert run(*command, "--max-new-tokens", "8", cwd=tmp_path, PYTHONPATH=str(site)).strip()


@pytest.mark.slow
def test_importing_loads_no_optional_package(tmp_path):
    """Transformers itself imports some of them, if they are installed."""
    code = (
        "import sys; from transformers import GenerationMixin, PreTrainedModel; before = set(sys.modules);"
        "import hf_specgen.cli; print(*{name.split('.')[0] for name in set(sys.modules) - before} - before)"
    )
    optional = {"bitsandbytes", "datasets", "gradio", "llama_cpp", "matplotlib", "numba", "peft", "scipy", "triton"}
    loaded = set(run(sys.executable, "-c", code, cwd=tmp_path).split())
    assert "hf_specgen" in loaded
    assert not loaded & optional


@pytest.mark.parametrize("release", ["4.57.1", "5.16.1", "6.0.0.dev0"])
def test_other_releases_of_transformers_are_refused(release):
    with pytest.raises(ImportError, match=f"{OLDEST} to {NEWEST}, and {release} is installed: run `pip install"):
        check_release(release)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "is_command"),
    [
        (["hf-specgen", "--help"], True),
        (["-m", "hf_specgen", "generate", "Hi"], True),
        (["-B", "-mhf_specgen"], True),
        (["-c", "import hf_specgen"], False),
        (["-m", "app", "hf_specgen"], False),
    ],
)
def test_an_unsupported_release_gives_the_command_one_sentence(tmp_path, arguments, is_command):
    (tmp_path / "transformers.py").write_text("__version__ = '4.57.1'")
    (tmp_path / "hf-specgen").write_text("from hf_specgen.cli import main")
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__init__.py").write_text("import hf_specgen")
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True)
    *traceback, last = done.stderr.splitlines()
    assert (done.returncode, bool(traceback)) == ((2, False) if is_command else (1, True))
    assert last.startswith(f"{'hf-specgen' if is_command else 'ImportError'}: hf_specgen supports Transformers")


def test_only_an_untested_release_is_warned_of(recwarn):
    for release in (f"{OLDEST}.0", f"{NEWEST}.9", "5.99.0"):
        check_release(release)
    assert ["5.99.0" in str(warning.message) for warning in recwarn] == [True]


def test_all_files_agree_on_the_versions():
    assert (
        f"transformers>={OLDEST},<6" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    assert re.findall(r"transformers==(\d+\.\d+)", (ROOT / ".ci" / "run").read_text()) == [NEWEST, OLDEST]
    assert f"## {hf_specgen.__version__} - " in (ROOT / "CHANGELOG.md").read_text()

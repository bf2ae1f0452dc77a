"""The script that writes docs/benchmarks.md from the data in benchmarks/."""

import json
import runpy
import shutil
from pathlib import Path

import pytest

from hf_specgen import __version__

ROOT = Path(__file__).parents[2]
RESULT = ROOT / "tests" / "bench" / "results_v1.json"
COMMAND = "hf-specgen bench --model tiny"


@pytest.fixture
def tables(tmp_path):
    """Runs a copy of the script, which reads and writes under `tmp_path`, and returns the page."""
    shutil.copytree(ROOT / "benchmarks", tmp_path / "benchmarks")
    (tmp_path / "docs").mkdir()
    main = runpy.run_path(str(tmp_path / "benchmarks" / "tables.py"))["main"]

    def run(*arguments):
        main(list(map(str, arguments)))
        return (tmp_path / "docs" / "benchmarks.md").read_text(encoding="utf-8")

    return run


def changed_result(folder, **changes):
    path = folder / "result.json"
    path.write_text(json.dumps(json.loads(RESULT.read_text()) | changes))
    return path


def zen3(root):
    return (root / "benchmarks" / "zen3.json").read_text(encoding="utf-8")


def test_the_committed_page_is_the_generated_one(tables):
    committed = (ROOT / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert tables() == committed, "Run `python benchmarks/tables.py`."


def test_add_stores_a_summary_and_replaces_a_run_with_the_same_label(tables, tmp_path):
    page = tables("add", "zen3", RESULT, "--workload", "tiny", "--command", COMMAND)
    assert f"| **tiny** | {__version__} | plain | 1.00 | 201.55 | 1.00× |  |  | 1.00× |" in page
    assert f"```sh\n{COMMAND}\n```" in page
    assert "p.jsonl" not in zen3(tmp_path)

    page = tables("add", "zen3", RESULT, "--workload", "tiny", "--command", COMMAND, "--release", "9.9")
    assert page.count("| **tiny** |") == page.count("| **tiny** | 9.9 |") == 1
    assert json.loads(zen3(tmp_path))["runs"][:-1] == json.loads(zen3(ROOT))["runs"]


def test_add_gives_ratios_and_the_range_and_drops_local_folders(tables, tmp_path):
    def rows(*rates):
        return {
            name: {"tokens_per_pass": 6, "tokens_per_row_pass": 1.5, "decoding_rate": rate, "whole_call_rate": rate - 5}
            for name, rate in zip(("plain", "kernels", "/home/me/mine local_head=/home/me/head"), rates, strict=True)
        }

    categories = {"qa": rows(10, 20, 25), "rag": rows(20, 40, 80)}
    result = changed_result(tmp_path, overall=rows(10, 20, 30), categories=categories)
    command = f"{COMMAND} --drafter /home/me/mine --drafter examples/drafters/echo"
    page = tables("add", "zen3", result, "--workload", "tiny", "--command", command)
    assert "| mine local_head=head | 1.50 | 30.00 | 3.00× | 2.50× to 4.00× | 1.50× | 5.00× |" in page
    assert f"{COMMAND} --drafter mine --drafter examples/drafters/echo" in page
    assert "/home" not in zen3(tmp_path)


def test_add_names_software_that_differs_from_the_machines(tables, tmp_path):
    machine = json.loads(RESULT.read_text())["machine"] | {"versions": {"torch": "99.0"}}
    page = tables("add", "zen3", changed_result(tmp_path, machine=machine), "--workload", "tiny", "--command", COMMAND)
    assert "**tiny.** Measured with torch 99.0." in page


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"machine": {"cpu": "Another", "threads": 2}}, "but zen3.json has"),
        ({"settings": {"device": "a GPU"}}, "but zen3.json has"),
        ({"complete": False}, "not a finished speed run"),
        ({"overall": {}}, "not a finished speed run"),
        ({"format_version": 0}, "must have `format_version`"),
    ],
)
def test_add_refuses_a_result_that_does_not_belong(tables, tmp_path, capsys, changes, message):
    with pytest.raises(SystemExit):
        tables("add", "zen3", changed_result(tmp_path, **changes), "--workload", "tiny", "--command", COMMAND)
    assert message in capsys.readouterr().err
    assert "tiny" not in zen3(tmp_path)

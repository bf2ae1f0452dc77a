import runpy
import tomllib
from pathlib import Path
from xml.etree import ElementTree

from huggingface_hub import SpaceCard
from packaging.requirements import Requirement

from hf_specgen.hf.versions import NEWEST

ROOT = Path(__file__).parents[3]
SPACE = ROOT / "examples" / "space"
pictures = runpy.run_path(str(SPACE / "pictures.py"))


def test_the_space_installs_what_the_package_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    listed = {line for line in (SPACE / "requirements.txt").read_text().splitlines() if not line.startswith("#")}
    needed = {line for line in project["dependencies"] if not line.startswith("transformers")}
    assert listed == {*needed, f"transformers=={NEWEST}.*"}
    card = SpaceCard((SPACE / "README.md").read_text()).data
    assert card.sdk_version in Requirement(project["optional-dependencies"]["demo"][0]).specifier
    assert (SPACE / card.app_file).is_file()


def test_text_is_neither_markup_nor_a_template():
    text = "</span><script>`${1}`{{a}}&amp;\\n"
    for page in (pictures["panel"]("", "", [(text, True)]), pictures["about"](text, False)):
        assert "".join(ElementTree.fromstring(page).itertext()) == text
        assert not set("${}`\\") & set(page)


def test_a_tree_shows_its_path_and_no_nodes_overlap():
    svg = ElementTree.fromstring(pictures["tree"](["r", "a", "<b>", "c", "d"], [-1, 0, 0, 2, 1], [0, 2], "e"))
    kinds = {group.findtext("text"): group.get("class") for group in svg.iter("g")}
    assert kinds == {"r": "root", "<b>": "accepted", "e": "own"} | dict.fromkeys("acd", "rejected")
    assert len({(box.get("x"), box.get("y")) for box in svg.iter("rect")}) == 6

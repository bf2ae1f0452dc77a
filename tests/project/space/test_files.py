import tomllib

from huggingface_hub import SpaceCard
from packaging.requirements import Requirement

from hf_specgen.hf.versions import NEWEST

from . import SPACE

PROJECT = tomllib.loads((SPACE.parents[1] / "pyproject.toml").read_text())["project"]
README = (SPACE / "README.md").read_text(encoding="utf-8")
LISTED = {line.partition("#")[0].strip() for line in (SPACE / "requirements.txt").read_text().splitlines()} - {""}


def test_the_space_installs_what_the_package_needs():
    needed = {line for line in PROJECT["dependencies"] if not line.startswith("transformers")}
    assert {line.removesuffix(",<2.12") for line in LISTED} == {*needed, f"transformers=={NEWEST}.*"}
    card = SpaceCard(README).data
    assert card.sdk_version in Requirement(PROJECT["optional-dependencies"]["demo"][0]).specifier
    assert (SPACE / card.app_file).is_file()


def test_the_space_is_set_up_for_zero_gpu():
    (torch,) = (one for one in map(Requirement, LISTED) if one.name == "torch")
    assert list(torch.specifier.filter(["2.11.0", "2.12.0", "2.13.0"])) == ["2.11.0"]
    assert "--space-sdk gradio --flavor zero-a10g" in README

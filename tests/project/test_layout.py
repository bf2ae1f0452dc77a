import ast
from importlib.util import resolve_name
from pathlib import Path

import hf_specgen

PACKAGE = Path(hf_specgen.__file__).parent
LAYERS = [
    ["utils"],
    ["core"],
    ["hf", "kernels", "networks"],
    ["runner", "checkpoints", "grammars"],
    ["drafters", "verifiers"],
    ["engine", "diffusion"],
    ["api"],
    ["training", "bench", "serve"],
    ["cli"],
]


def imported_folders(file):
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (name.partition(".")[2].partition(".")[0] for name in names if name.split(".")[0] == "hf_specgen")


def test_a_folder_imports_only_from_the_layers_before_it():
    assert {file.name for file in PACKAGE.glob("*.py")} == {"__init__.py", "__main__.py"}
    assert {file.parent.name for file in PACKAGE.glob("*/__init__.py")} == {name for layer in LAYERS for name in layer}
    for depth, layer in enumerate(LAYERS):
        for folder in layer:
            allowed = {folder, *(name for earlier in LAYERS[:depth] for name in earlier)}
            allowed -= {"drafters", "verifiers"} if folder == "engine" else set()  # it knows only their protocols
            for file in (PACKAGE / folder).rglob("*.py"):
                assert set(imported_folders(file)) <= allowed, file

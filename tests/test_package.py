"""The package as a whole: its layers and its wheel."""

import ast
import shutil
import subprocess
import sys
import zipfile
from importlib.util import resolve_name

import pytest
from tiny import ROOT

LAYERS = [
    *("messages", "bounds", "numerics", "writing", "cache", "outputs", "settings", "forking"),
    *("backbones", "data", "prompts"),
    *("losses", "heads", "adapter", "tuner", "classifier", "evaluation", "review", "training", "export", "cli"),
]


ADAPTER_LAYERS = ["parts", "storage", "adapter", "views", "model", "opening", "changing"]


@pytest.mark.parametrize(("package", "layers"), [("peft_empl", LAYERS), ("peft_empl.adapter", ADAPTER_LAYERS)])
def test_each_folder_imports_only_from_those_above_it(package, layers):
    def layer(module):
        name = module.removeprefix(f"{package}.").partition(".")[0]
        return layers.index(name) if module.startswith(f"{package}.") and name[0] != "_" else None

    upward = []
    for file in ROOT.joinpath(*package.split(".")).rglob("*.py"):
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level and layer(module) is not None:
                imported = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
                if (layer(imported) or 0) > layer(module):
                    upward.append(f"{module} imports {imported}")
    assert upward == []


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "peft_empl", source / "peft_empl", ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {"peft_empl/py.typed", *files} <= set(wheel.namelist())

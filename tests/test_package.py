"""The package as a whole: its layers and its wheel."""

import ast
import shutil
import subprocess
import sys
import zipfile

from tiny import ROOT

LAYERS = [
    *("messages", "bounds", "numerics", "writing", "cache", "outputs", "settings", "backbones", "data", "prompts"),
    *("losses", "heads", "adapter", "tuner", "classifier", "evaluation", "review", "training", "export", "cli"),
]


def test_each_folder_imports_only_from_those_above_it():
    upward = [
        f"{file.relative_to(ROOT)} imports {node.module}"
        for file in (ROOT / "peft_empl").glob("*/*.py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        if isinstance(node, ast.ImportFrom)
        and node.level == 2
        and LAYERS.index(node.module.partition(".")[0]) >= LAYERS.index(file.parent.name)
    ]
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

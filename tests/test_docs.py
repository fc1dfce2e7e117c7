"""The README's code runs, and the reference pages agree with the code."""

import ast
import inspect
import re
import shlex

import pytest
from tiny import ROOT, picture, write_folder

import peft_empl
from peft_empl import EMPLConfig, EMPLTrainingArguments, PromptClassifier
from peft_empl.backbones.loading import DEFAULT_MODEL
from peft_empl.settings import SETTING_NAMES

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture
def as_a_reader(siglip, tmp_path, monkeypatch):
    """In an empty folder, with a tiny default model."""
    monkeypatch.chdir(tmp_path)
    for module in ("training.job", "review.checking"):
        monkeypatch.setattr(f"peft_empl.{module}.DEFAULT_MODEL", siglip.folder)


@pytest.mark.usefixtures("hub", "as_a_reader")
def test_the_readmes_code_runs(siglip, cli, capsys, tmp_path):
    for name, classes in {"photos": ["cat", "owl"], "animals": ["cat", "owl"], "vehicles": ["boat", "lamp"]}.items():
        write_folder(tmp_path / name, classes)
    picture("cat", 99).save("image.jpg")

    printed = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", PAGES[0].read_text(encoding="utf-8"), re.DOTALL):
        if language == "python":
            exec(code.replace(DEFAULT_MODEL, siglip.folder), {})
            printed += capsys.readouterr().out.splitlines()
            continue
        for line in code.replace("accelerate launch examples/train.py", "peft-empl train").splitlines():
            outcome = cli(*shlex.split(line)[1:])
            assert outcome.code == 0, outcome.err
    assert (printed[0], printed[-1]) == ("cat", "cat")


def test_every_setting_is_listed_with_its_default():
    section = (ROOT / "docs/api.md").read_text(encoding="utf-8").split("## `EMPLConfig`")[1].split("\n## ")[0]
    listed = {name: ast.literal_eval(text) for name, text in re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", section, re.M)}
    assert listed == {name: getattr(EMPLConfig(), name) for name in SETTING_NAMES}


def test_every_public_argument_is_in_its_docstring():
    public = [getattr(peft_empl, name) for name in peft_empl.__all__ if name != "Adapter"]  # nobody constructs one
    methods = [one for name, one in inspect.getmembers(PromptClassifier, inspect.isroutine) if name[0] != "_"]
    own = {EMPLConfig: SETTING_NAMES, EMPLTrainingArguments: ["label_column", "class_statistics", "fast_steps"]}
    missing = [
        (one.__name__, argument)
        for one in (*public, *methods)
        for argument in own.get(one) or inspect.signature(one).parameters
        if argument != "self" and f"    {argument}: " not in one.__doc__
    ]
    assert missing == []


def test_a_classifier_shows_only_its_documented_members(clip):
    section = (ROOT / "docs/api.md").read_text(encoding="utf-8").split("## `PromptClassifier`")[1].split("\n## ")[0]
    shown = [name for name in dir(PromptClassifier.from_pretrained(clip.folder)) if name[0] != "_"]
    assert [name for name in shown if not re.search(rf"`{name}[`(]", section)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

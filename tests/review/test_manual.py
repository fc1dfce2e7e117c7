"""The workflow and the recipes run as they are written."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from tiny import ROOT, picture, write_folder


@pytest.fixture
def run(siglip, cli, tmp_path, monkeypatch):
    """Runs a line in an empty folder, with a tiny default model."""
    monkeypatch.chdir(tmp_path)
    for module in ("backbones.loading", "training.job", "review.checking"):
        monkeypatch.setattr(f"peft_empl.{module}.DEFAULT_MODEL", siglip.folder)

    def ran(line):
        outcome = cli(*shlex.split(line)[1:])
        assert outcome.code == 0, outcome.err
        return outcome

    return ran


def commands_in(text):
    return re.findall(r"^peft-empl .*", text, re.MULTILINE)


def label_by_eye(tab, section, most):
    """The files' names tell what a person would see."""
    tab.page.click(f"nav a[href='#{section}']")
    for name in tab.cards(section).locator(".file").all_inner_texts()[:most]:
        tab.type(name.partition("-")[0])


def test_the_workflow_goes_from_a_pile_to_sorted_folders(run, open_page, tmp_path):
    Path("dump").mkdir()
    names = {kind: [f"{kind}-{seed}.png" for seed in range(10, 30)] for kind in ("cat", "owl")}
    for kind, own in names.items():
        for seed, name in enumerate(own):
            picture(kind, seed).save(f"dump/{name}")

    trained_on = []
    for line in commands_in((ROOT / "docs/workflow.md").read_text(encoding="utf-8")):
        outcome = run(line)
        if "--report" in line:
            tab = open_page(tmp_path / "review.html")
            if not trained_on:
                # A random model's search finds anything, so the person also looks some of each up in the pile.
                for words, most in {"": 20, "dump/cat": 3, "dump/owl": 3}.items():
                    tab.page.fill("#search", words)
                    label_by_eye(tab, "all", most)
            label_by_eye(tab, "next", 4)
            tab.save()
        elif " train " in line:
            trained_on.append(int(re.search(r"Read train: (\d+)", outcome.err)[1]))
    first, second = trained_on
    assert 24 <= first == second - 4
    assert {folder.name: sorted(path.name for path in folder.iterdir()) for folder in Path().glob("sorted/*/")} == names


def recipe(run, heading):
    """Writes the section's file, runs its commands, and returns what `train` said and the table of answers."""
    section = (ROOT / "docs/data.md").read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    content, name = re.search(r"```(?:csv|json)\n(.*?)```\s+With that as `(.*?)`", section, re.DOTALL).groups()
    Path(name).write_text(content)
    Path("photos").mkdir()
    for number, kind in enumerate(["cat", "owl", "boat", "lamp", "AnnualCrop"], 1):
        picture(kind).save(f"photos/{number}.jpg")
    train, predict = commands_in(section)
    said = run(train).err
    run(predict)
    with open(predict.split()[-1], encoding="utf-8-sig", newline="") as file:
        return said, list(csv.DictReader(file))


def test_the_recipe_for_tags(run):
    said, answers = recipe(run, "Tags")
    assert "4 images of 2 tags, 1 with no tag" in said
    assert (len(answers), "labels" in answers[0]) == (5, True)


def test_the_recipe_for_several_columns(run):
    answers = recipe(run, "Several label columns")[1]
    assert answers[0].keys() >= {"colour", "colour_score", "type", "type_score"}
    assert {row["colour"] for row in answers} <= {"red", "blue"}


def test_the_recipe_for_many_images(run):
    write_folder(Path("photos"), ["cat", "owl"], count=330)
    section = (ROOT / "docs/data.md").read_text(encoding="utf-8").split("\n## Many images\n")[1].split("\n## ")[0]
    for line in commands_in(section):
        run(line)
    assert Path("answers.csv").read_text(encoding="utf-8-sig").count(",owl,") == 330


def test_the_recipe_for_descriptions(run):
    for folder, code in zip(sorted(write_folder(Path("stock"), ["cat", "owl"]).iterdir()), "12", strict=True):
        folder.rename(f"stock/SKU-{code}")
    assert [row["label"] for row in recipe(run, "Descriptions")[1][:2]] == ["SKU-1", "SKU-2"]
    assert "white sneaker" in Path("out/stock/README.md").read_text(encoding="utf-8")

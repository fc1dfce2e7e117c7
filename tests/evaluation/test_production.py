"""`evaluate --max_error` and `--against` as users run them, and the page of the manual that shows them."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score
from tiny import COLORS, ROOT, picture, rows, write_folder

from peft_empl import PromptClassifier, fit

PAIR = ["cat", "owl"]


def write_table(name, items):
    Path("shots").mkdir(exist_ok=True)
    lines = ["image,label,item"]
    for item in items:
        for number, side in enumerate(["front", "side"]):
            picture(PAIR[item % 2], 2 * item + number).save(path := f"shots/{item}-{side}.jpg")
            lines.append(f"{path},{PAIR[item % 2]},{item}")
    Path(name).write_text("\n".join(lines))


def test_the_page_runs_from_a_table_to_a_served_export_and_a_labelled_file(siglip, cli, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("peft_empl.training.job.DEFAULT_MODEL", siglip.folder)
    for name, items in {"shots.csv": range(10), "week2.csv": range(10, 14), "fresh.csv": range(20, 120)}.items():
        write_table(name, items)
    printed, page = "", (ROOT / "docs/production.md").read_text(encoding="utf-8")
    for line in re.findall(r"^peft-empl .*", page, re.MULTILINE):
        outcome = cli(*shlex.split(line)[1:])
        assert outcome.code == 0, outcome.err
        printed += outcome.out
    assert "holdout, 4 images" in printed
    assert "--min_score 0 answers 100.0% of the images, at most 5% wrong" in printed
    assert "Gain in accuracy: +0.0 points" in printed

    monkeypatch.syspath_prepend(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})
    served, classified, labelled = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (served, classified[0], labelled) == (["cat"], "cat", ["cat", "cat"])

    write_table("few.csv", range(20, 50))
    few = ["evaluate", "adapter", "--dataset", "few.csv", "--max_error", 0.05, "--group_column", "item"]
    assert int(re.search(r"too few images.* About (\d+)", cli(*few).out)[1]) >= 2 * 45


@pytest.fixture(scope="module")
def weeks(clip, tmp_path_factory):
    """Two adapters, and a test whose colours go from one class to the other. Each has seen two of its images."""
    root = tmp_path_factory.mktemp("weeks")
    write_folder(root / "test", PAIR, count=2, start=5)
    for name, start, count in [("old", 5, 1), ("new", 6, 12)]:
        fit(
            write_folder(root / f"of-{name}", PAIR, count, start),
            model=clip.folder,
            max_steps=0,
            output_dir=root / name,
        )
    random = np.random.default_rng(0)
    for number, share in enumerate(np.linspace(0, 1, 120)):
        colour = (1 - share) * np.array(COLORS["cat"]) + share * np.array(COLORS["owl"])
        pixels = random.normal(colour, 60, (16, 16, 3)).clip(0, 255).astype("uint8")
        label = PAIR[int(share + random.normal(0, 0.12) > 0.5)]
        Image.fromarray(pixels).save(root / "test" / label / f"mixed{number}.png")
    return root, sorted(map(str, root.glob("test/*/mixed*")))


def test_the_gain_and_the_changes_are_those_of_two_predictions(cli, weeks):
    root, images = weeks
    outcome = cli("evaluate", root / "new", "--against", root / "old", "--dataset", root / "test", "--json")
    found, labels = outcome.json[0]["against"], [Path(image).parent.name for image in images]
    assert "4 of the 124 images are training images" in outcome.err
    before, after = (PromptClassifier.from_pretrained(root / name).predict(images) for name in ("old", "new"))
    every = zip(images, labels, before, after, strict=True)
    changed = [dict(zip(["image", "label", "before", "after"], one, strict=True)) for one in every if one[2] != one[3]]
    assert sorted(found["changed"], key=lambda one: one["image"]) == changed != []
    assert found["gain"] == pytest.approx(np.equal(after, labels).mean() - np.equal(before, labels).mean())
    assert found["interval"][0] < found["gain"] < found["interval"][1]


def test_predict_answers_the_share_that_was_promised(cli, weeks):
    root, images = weeks
    images = [*images, *root.glob("test/*/5.png")]
    (found,) = cli("evaluate", root / "new", "--dataset", root / "test", "--max_error", 0.2, "--json").json
    answers = cli("predict", root / "new", *images, "--min_score", found["min_score"], "--json").json
    wrong = [one["label"] != Path(one["image"]).parent.name for one in answers if one["label"] != "unsure"]
    assert 0.2 < len(wrong) / len(images) == pytest.approx(found["answered"])
    assert found["answered"] < 1
    assert np.mean(wrong) < 0.2


def test_tags_are_compared_by_macro_f1_and_get_no_promise(clip, cli, weeks, tmp_path):
    root, images = weeks
    tags = [[Path(image).parent.name, *["odd"] * (number % 3 == 0)] for number, image in enumerate(images)]
    table = [{"image": image, "tags": own} for image, own in zip(images, tags, strict=True)]
    answers = []
    for name, part in {"old": table[::12], "new": table[::4]}.items():
        answers.append(fit(part, model=clip.folder, max_steps=0, output_dir=tmp_path / name).predict(images))
    (tmp_path / "t.csv").write_text(
        "\n".join(["image,tags", *(f"{one['image']},{'|'.join(one['tags'])}" for one in table)])
    )
    test = ["evaluate", tmp_path / "new", "--dataset", tmp_path / "t.csv", "--label_separator", "|"]

    def unseen(named):
        return [[tag in own for tag in (*PAIR, "odd")] for number, own in enumerate(named) if number % 4]

    before, after = (f1_score(unseen(tags), unseen(one), average="macro") for one in answers)
    found = cli(*test, "--against", tmp_path / "old", "--json").json[0]["against"]
    assert found["gain"] == pytest.approx(after - before) != 0
    assert "one label an image" in cli(*test, "--max_error", 0.1).err
    assert "two adapters of one kind" in cli(*test, "--against", root / "old").err


def test_nothing_is_promised_of_training_images_a_filter_or_a_percentage(clip, cli, weeks, tmp_path):
    root, _ = weeks
    fit(rows(["cat"]), model=clip.folder, output_dir=tmp_path)
    for adapter, data, error, cause in [
        (root / "new", "of-new", 0.1, "no test"),
        (root / "new", "test", 5, "between 0 and 1"),
        (tmp_path, "test", 0.1, "two classes or more"),
    ]:
        outcome = cli("evaluate", adapter, "--dataset", root / data, "--max_error", error)
        assert (outcome.code, cause in outcome.err) == (1, True)

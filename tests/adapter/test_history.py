"""An adapter depends on what it holds, and not on the commands that led there."""

import random
import warnings
from dataclasses import replace

import pytest
import torch
from tiny import COLORS, picture, rows, write_folder

from peft_empl import PromptClassifier, add, compose, edit, fit
from peft_empl.adapter.adapter import Adapter

KINDS = list(COLORS)
ASKED = [picture(kind, 99) for kind in KINDS]


def labelled(content):
    return [{"image": picture(*image), "label": label} for image, label in sorted(content.items())]


def scores(adapter, names):
    return PromptClassifier.from_pretrained(adapter).predict_proba(ASKED, names).log()


@pytest.fixture(scope="module")
def quick(clip):
    return lambda data, **flags: compose([fit(data, model=clip.folder, max_steps=0, **flags)])


def random_history(clip, draw, folder):
    """The adapter, and the label of each image that it should hold."""
    numbers = iter(range(100))

    def fresh(count):
        return {(kind, next(numbers)): kind.lower() for kind in draw.sample(KINDS, count) for _ in range(2)}

    content = fresh(3)
    adapter, removable = add(clip.folder, labelled(content)), {}
    for step in range(7):
        action, labels = (
            draw.choice(["add", "move", "rename", "compose", "remove", "save"]),
            sorted({*content.values()}),
        )
        if action == "add":
            content |= (more := fresh(draw.randint(1, 2)))
            adapter = add(adapter, labelled(more))
        elif action == "move":
            image = draw.choice(sorted(content))
            content[image] = draw.choice(labels)
            adapter = add(adapter, labelled({image: content[image]}))
        elif action == "rename":
            old, new = draw.choice(labels), draw.choice([*labels[: len(labels) - 2], f"thing {'abcdefg'[step]}"])
            content = {image: new if label == old else label for image, label in content.items()}
            adapter = edit(adapter, rename={old: new})
        elif action == "compose":
            removable[f"step-{step}"] = more = fresh(2)
            add(clip.folder, labelled(more)).save_pretrained(folder / f"step-{step}")
            adapter, content = compose(draw.sample([adapter, folder / f"step-{step}"], 2)), content | more
        elif action == "remove" and removable:
            name, gone = removable.popitem()
            adapter = compose([adapter], remove=[name])
            content = {image: label for image, label in content.items() if image not in gone}
        else:
            adapter.save_pretrained(folder / "saved")
            adapter = Adapter.load(folder / "saved")
    return adapter, content


@pytest.mark.parametrize("seed", range(12))
def test_any_history_gives_the_scores_of_its_content(clip, tmp_path, seed):
    """The images are too few for truncation, so the statistics agree to float32's rounding.

    The head's fitted weights need the images, so they are kept through a history. The scores agree once both have the
    same ones, or the images are given again.
    """
    with warnings.catch_warnings(action="ignore"):
        adapter, content = random_history(clip, random.Random(seed), tmp_path)
        if emptied := sorted(set(adapter.classes) - set(content.values())):
            adapter = edit(adapter, drop=emptied)
        direct, refitted = add(clip.folder, labelled(content)), add(adapter, labelled(content))
    names = sorted(direct.classes)
    assert sorted(adapter.classes) == names
    same_weights = replace(adapter, recipes=direct.recipes)
    torch.testing.assert_close(scores(same_weights, names), scores(direct, names), atol=2e-3, rtol=0)
    torch.testing.assert_close(scores(refitted, names), scores(direct, names), atol=2e-3, rtol=0)


def test_mended_labels_take_their_pseudo_labels_with_them(clip, quick):
    pile, right = (
        rows(KINDS[:2], 10, 50).remove_columns("label"),
        {(kind, n): kind for kind in KINDS[:2] for n in (0, 1)},
    )
    swapped = quick(labelled({image: KINDS[image[0] == "cat"] for image in right}), unlabelled=pile)
    with pytest.warns(UserWarning, match="peft-empl add ADAPTER --unlabelled"):
        mended = add(swapped, labelled(right))
    torch.testing.assert_close(scores(mended, KINDS[:2]), scores(quick(labelled(right)), KINDS[:2]))
    with warnings.catch_warnings(action="error"):
        again = add(swapped, labelled(right), unlabelled=pile)
    torch.testing.assert_close(scores(again, KINDS[:2]), scores(quick(labelled(right), unlabelled=pile), KINDS[:2]))


def test_additions_to_a_composite_outlast_its_parts(parts):
    grown = add(compose(parts[:2]), rows(["owl", "lamp"]))
    rest = compose([grown], remove=["a", "b"])
    assert PromptClassifier.from_pretrained(rest).predict([picture("owl", 99), picture("lamp", 99)]) == ["owl", "lamp"]
    assert fit(rows(["owl", "lamp"]), start_from=rest, max_steps=1).classes == ["owl", "lamp"]


def test_shared_images_count_once_or_are_reported(quick):
    few, more, later = (quick(rows(count=count, start=start)) for count, start in [(3, 0), (6, 0), (4, 4)])
    both = compose([few, more])
    torch.testing.assert_close(scores(both, KINDS), scores(more, KINDS))
    torch.testing.assert_close(scores(compose([both], remove=["part-1-2"]), KINDS), scores(few, KINDS))
    with pytest.warns(UserWarning, match="share 6 images"):
        compose([more, later])


def test_no_file_names_a_class_that_is_gone(clip, cli, tmp_path):
    write_folder(tmp_path / "data", ["cat", "owl", "lamp", "boat"])
    flags = ["--model", clip.folder, "--max_steps", 2, "--license", "mit", "--preset", "empl"]
    cli(
        "train",
        "--dataset",
        tmp_path / "data",
        "--classes",
        "cat",
        "owl",
        "lamp",
        *flags,
        "--output_dir",
        tmp_path / "out",
    )
    cli("edit", tmp_path / "out", "--drop", "lamp", "--output_dir", tmp_path / "out")
    everything = b"".join(path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file())
    assert [word for word in (b'"owl"', b'"lamp"', b"boat", b"license: mit") if word in everything] == [
        b'"owl"',
        b"license: mit",
    ]


def test_a_checkpoint_that_still_has_a_dropped_class_is_named(clip, cli, tmp_path):
    fit(rows(), model=clip.folder, max_steps=1, save_steps=1, output_dir=tmp_path)
    assert "'checkpoint-1'" in cli("edit", tmp_path, "--drop", "cat", "--output_dir", tmp_path).err


def test_going_on_keeps_what_the_adapter_is(clip):
    bare = fit(rows(), model=clip.folder, max_steps=1, no_class_statistics=True, license="mit")
    further = compose([fit(rows(["owl", "lamp"]), start_from=bare, max_steps=1)])
    assert (further.images, further.card_header) == ([], {"license": "mit"})

    first = fit(rows(), model=clip.folder, max_steps=2)
    shades = labelled({(kind, n): shade for kind, shade in [("boat", "light"), ("lamp", "dark")] for n in range(3)})
    both = fit(shades, start_from=first, view="shade", max_steps=2)
    assert both.views == {"label": first.classes, "shade": ["dark", "light"]}
    torch.testing.assert_close(both.predict_proba(ASKED, view="label"), first.predict_proba(ASKED))


def test_the_estimate_after_going_on_counts_the_earlier_classes(clip, capsys):
    first = fit(rows(["cat", "owl"], 12), model=clip.folder, max_steps=0)
    twins = labelled({(kind, n): label for kind, label in [("cat", "twin"), ("boat", "boat")] for n in range(20, 32)})
    fit(twins, start_from=first, max_steps=0)
    assert 50 <= float(capsys.readouterr().err.split("in turn): ")[-1].split("%")[0]) < 95

"""`fit` and `add`: learning without a gradient step, and putting a label right."""

import pytest
import torch
from tiny import CLASSES, ROOT, context_of, picture, rows, write_folder

from peft_empl import PromptClassifier, add, compose, fit

IMAGES = [picture(name, 99) for name in (*CLASSES, "owl")]
FORMAT_1 = ROOT / "tests/fixtures/format-1"


def scores(adapter, classes=CLASSES, **options):
    return PromptClassifier.from_pretrained(adapter, **options).predict_proba(IMAGES, classes)


def head_weights(adapter):
    return adapter.config.recipes["label"]


def labelled(*triples):
    return [{"image": picture(kind, seed), "label": label} for kind, seed, label in triples]


def test_no_steps_give_an_ordinary_adapter(base, tmp_path):
    classifier = fit(write_folder(tmp_path / "data"), model=base.folder, max_steps=0)
    assert torch.equal(context_of(classifier.model), context_of(base.adapted(deep_layers=4)))
    assert classifier.predict(IMAGES[:3]) == CLASSES
    classifier.save_pretrained(tmp_path / "out")
    for same in (tmp_path / "out", compose([classifier]), add(base.folder, tmp_path / "data")):
        torch.testing.assert_close(scores(same), classifier.predict_proba(IMAGES, CLASSES))
    assert [path.name for path in tmp_path.iterdir() if path.name not in ("data", "out")] == []


def test_fit_takes_the_flags_of_train(clip, cli, tmp_path):
    data = write_folder(tmp_path / "data")
    cli(
        "train",
        "--model",
        clip.folder,
        "--dataset",
        data,
        "--shots",
        2,
        "--seed",
        3,
        "--num_unseen",
        2,
        "--output_dir",
        tmp_path / "out",
    )
    torch.testing.assert_close(
        fit(data, model=clip.folder, shots=2, seed=3, num_unseen=2).predict_proba(IMAGES, CLASSES),
        scores(tmp_path / "out"),
    )
    with pytest.raises(TypeError, match="'shot'"):
        fit(data, shot=2)


def test_add_fits_the_weights_again_only_given_every_counted_image(clip):
    first = add(clip.folder, rows(count=2))
    assert head_weights(add(first, rows(count=2, start=2))) == head_weights(first)
    assert head_weights(add(first, rows())) == head_weights(add(clip.folder, rows())) != head_weights(first)


def test_add_keeps_the_cards_history(clip, parts, tmp_path):
    add(parts[0], rows(["owl"])).save_pretrained(tmp_path)
    assert "| steps | 3 |" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("everything", [True, False])
def test_an_image_that_comes_back_under_another_label_moves(clip, capsys, everything):
    right = labelled(*((name, seed, name) for name in CLASSES for seed in range(4)))
    wrong = [{**right[0], "label": "AnnualCrop"}, *right[1:]]
    mended, fresh = add(add(clip.folder, wrong), right if everything else right[:2]), add(clip.folder, right)
    assert "relabelled 1" in capsys.readouterr().err
    ours, theirs = (one.model_of("label").statistics for one in (mended, fresh))
    order = [fresh.classes.index(name) for name in mended.classes]
    torch.testing.assert_close(ours.means, theirs.means[order], atol=1e-5, rtol=0)
    torch.testing.assert_close(ours.scatter(), theirs.scatter(), atol=1e-5, rtol=0)


def test_a_renamed_folder_points_to_edit(parts):
    with pytest.warns(UserWarning, match=r"No image is left in 'cat'.*peft-empl edit"):
        fit(
            labelled(*((name, seed, name.replace("cat", "kitten")) for name in CLASSES[:2] for seed in range(4))),
            start_from=parts[0],
            max_steps=0,
        )


def test_a_class_can_have_only_a_name_and_get_images_later(clip, parts):
    named = add(parts[0], names=["owl", "cat"])
    assert named.classes == ["cat", "golden_retriever", "owl"]
    torch.testing.assert_close(scores(named, None), scores(parts[0], named.classes))
    torch.testing.assert_close(scores(add(named, rows(["owl"])), None), scores(add(parts[0], rows(["owl"])), None))
    names_alone = add(clip.folder, names=["owl", "lamp"])
    torch.testing.assert_close(scores(names_alone, None), scores(clip.folder, ["owl", "lamp"]))
    # Beside a tuned part they are read as any new name is, and not by the tuned text alone.
    composite = PromptClassifier.from_pretrained(compose([parts[0], names_alone]))
    tuned = composite.predict_proba(IMAGES, ["owl", "lamp"], prompt_only=True)
    halfway = ((tuned.log() + scores(names_alone, None).log()) / 2).softmax(1)
    torch.testing.assert_close(composite.predict_proba(IMAGES, ["owl", "lamp"]), halfway)


def test_a_bare_prompt_keeps_its_classes_when_others_get_images(clip, tmp_path):
    clip.train(tmp_path, class_statistics=False)
    torch.testing.assert_close(scores(add(tmp_path, rows(["owl", "lamp"]))), scores(tmp_path))


def test_a_format_1_adapter_takes_images_and_says_what_it_cannot_do(clip):
    with pytest.warns(UserWarning, match="did not record the labels of 1 image"):
        grown = add(FORMAT_1, labelled(("cat", 0, "owl"), ("owl", 0, "owl")), base_model=clip.folder)
    counts = dict(zip(grown.classes, grown.counts("label").tolist(), strict=True))
    assert counts == {"cat": 8, "golden_retriever": 4, "AnnualCrop": 4, "owl": 1}
    assert grown.model_of("label").statistics.size == 24  # the pooled feature alone
    again, before = (scores(one, base_model=clip.folder) for one in (compose([grown], remove=["added"]), FORMAT_1))
    torch.testing.assert_close(again, before)


def test_a_class_of_nothing_but_copies_is_kept_by_name(clip):
    images = labelled(("cat", 0, "cat"), ("owl", 1, "owl"), ("owl", 0, "owl"), ("owl", 0, "lamp"))
    with pytest.warns(UserWarning, match="again under another label"):
        adapter = add(clip.folder, images)
    assert sorted(adapter.classes) == ["cat", "lamp", "owl"]
    assert adapter.counts("label").sum() == 2

import pytest
import torch
import torch.nn.functional as F
from tiny import CLASSES, picture, rows, write_folder

from peft_empl import PromptClassifier, add, compose, edit, fit
from peft_empl.backbones.layers import POOLED
from peft_empl.heads.classes import ClassModel
from peft_empl.heads.fitting import prior_weights
from peft_empl.heads.pool import Clusters, pseudo_labels
from peft_empl.heads.statistics import ClassStatistics, measure

IMAGES = [picture(name, 99) for name in CLASSES]


def pile(classes=CLASSES, start=20):
    return [picture(name, seed) for name in classes for seed in range(start, start + 10)]


def scores(adapter):
    return PromptClassifier.from_pretrained(adapter).predict_proba([*IMAGES, picture("owl")], CLASSES)


def model_of(statistics):
    return ClassModel(statistics, POOLED, prior_weights((), 1, len(statistics.counts), False))


def soft_labels(features, first):
    model = model_of(ClassStatistics.empty(first.shape[1], features.shape[1]))
    return pseudo_labels(Clusters(features, torch.arange(len(features)), model, 0.133), first).probabilities


def test_the_clusters_give_the_heads_cosine_with_the_image_taken_out_of_its_class():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(3).repeat(10)
    x = F.normalize(torch.eye(8)[labels] + 0.3 * torch.randn(30, 8, generator=generator)).double()
    clusters = Clusters(x, torch.arange(6, 30), model_of(measure([(x[:6], labels[:6])], 3)), 1.0)
    found = clusters.outputs(F.one_hot(labels[6:]).float())
    whole = measure([(x, labels)], 3)
    offsets = whole.means - whole.centre
    metric = torch.linalg.inv(whole.scatter() + 0.25 * offsets.T @ offsets + 0.04 * torch.eye(8))
    root = torch.linalg.cholesky(metric)
    for row in range(6, 30):
        means = whole.means.clone()
        means[labels[row]] = (10 * means[labels[row]] - x[row]) / 9
        cosines = F.cosine_similarity((x[row] - whole.centre) @ root, (means - whole.centre) @ root)
        torch.testing.assert_close(found[row - 6], (1 + 2 * cosines.float()) / 3, atol=1e-3, rtol=0)


@pytest.mark.parametrize("present", [6, 2], ids=["even", "a third of the classes"])
def test_soft_labels_mend_noisy_first_answers(present):
    generator, labels = torch.Generator().manual_seed(0), torch.arange(present).repeat(40)
    features = torch.eye(32)[labels] + 0.15 * torch.randn(len(labels), 32, generator=generator)
    first = 2 * F.one_hot(labels, 6) + 1.2 * torch.randn(len(labels), 6, generator=generator) + torch.eye(6)[0]
    after = soft_labels(features, first)
    assert (first.argmax(1) == labels).float().mean() < 0.75
    assert (after.argmax(1) == labels).float().mean() > (0.95 if present == 6 else 0.9)


def test_a_pool_without_clusters_leaves_the_first_answers_alone():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(6).repeat_interleave(torch.arange(6) * 12 + 4)
    first = 3 * F.one_hot(labels, 6) + torch.randn(len(labels), 6, generator=generator)
    soft = soft_labels(torch.randn(len(labels), 256, generator=generator), first)
    assert (soft.argmax(1) == first.argmax(1)).float().mean() > 0.95


def test_a_pool_is_one_part_that_the_next_replaces_and_that_can_be_removed(clip, cli, tmp_path):
    plain = add(clip.folder, rows(count=2))
    once, twice = add(plain, unlabelled=pile()), add(add(plain, unlabelled=pile(["owl"])), unlabelled=pile())
    torch.testing.assert_close(scores(twice), scores(once))
    assert not torch.allclose(scores(once), scores(plain), atol=1e-3)
    assert once.counts("label").tolist() == [2, 2, 2]
    torch.testing.assert_close(scores(compose([once], remove=["unlabelled"])), scores(plain))
    once.save_pretrained(tmp_path)
    assert "## Unlabelled images" in (tmp_path / "README.md").read_text()
    assert "pseudo-labels" in cli("inspect", tmp_path).out


def test_train_skips_labelled_and_unreadable_images_of_the_pile(clip, cli, tmp_path):
    data, dump = write_folder(tmp_path / "data"), write_folder(tmp_path / "dump", count=6)
    (dump / "broken.jpg").write_text("no image")
    outcome = cli(
        "train",
        "--model",
        clip.folder,
        "--dataset",
        data,
        "--unlabelled",
        dump,
        "--max_steps",
        1,
        "--output_dir",
        tmp_path / "out",
    )
    assert "Took in 6 unlabelled images; 12 were labelled or copies." in outcome.err
    assert "broken.jpg" in outcome.err
    assert scores(tmp_path / "out")[:3].argmax(1).tolist() == [0, 1, 2]
    further = fit(rows(["lamp", "boat"]), start_from=tmp_path / "out", max_steps=1)
    assert further.predict([*IMAGES, picture("lamp")]) == [*CLASSES, "lamp"]


def test_names_and_a_pile_make_an_ordinary_adapter(clip):
    adapter = add(clip.folder, names=CLASSES, unlabelled=pile())
    classifier = PromptClassifier.from_pretrained(adapter)
    assert sorted(classifier.predict(IMAGES)) == sorted(CLASSES)  # a random model cannot know which name is whose
    assert [classifier.predict(image) for image in IMAGES] == classifier.predict(IMAGES)
    with pytest.warns(UserWarning, match="pseudo-labels are dropped.*--unlabelled"):  # they were made without "lamp"
        both = compose([adapter, add(clip.folder, rows(["lamp", "owl"]))])
    assert not any(part.is_pool for part in both.parts)
    assert edit(adapter, rename={"cat": "SKU-1"}).parts[-1].is_pool  # the model reads what it did
    with pytest.raises(ValueError, match="needs class statistics"):
        classifier.predict(IMAGES, allow_none=True)


def test_strangers_in_the_pile_are_still_none_of_these(clip):
    classifier = fit(rows(count=8), model=clip.folder, max_steps=0, unlabelled=pile([*CLASSES, "lamp"]))
    strangers, cats = (
        classifier.predict([picture(kind, n) for n in range(200, 240)], allow_none=True) for kind in ("lamp", "cat")
    )
    assert strangers == [None] * 40
    assert cats.count("cat") >= 28


def test_a_pile_needs_classes_and_statistics(clip):
    with pytest.raises(ValueError, match="two classes or more"):
        add(clip.folder, unlabelled=pile())
    with pytest.raises(ValueError, match="keeps class statistics"):
        fit(rows(), model=clip.folder, unlabelled=pile(), class_statistics=False)

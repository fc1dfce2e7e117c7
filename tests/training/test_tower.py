"""`tune_images`. These classes differ by a faint tint under noise, so that a tiny tower has something to learn."""

import json
import math
import pickle
import re
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from datasets import Dataset, Image
from peft import AutoPeftModel, PeftModel
from PIL.Image import fromarray
from tiny import CLASSES, COLORS
from transformers import AutoModel, pipeline

from peft_empl import PromptClassifier, add, compose, fit
from peft_empl.adapter.adapter import Adapter
from peft_empl.backbones import backbone_of
from peft_empl.heads import fitting
from peft_empl.training import tower

COUNT = 12
TOWER_FILES = ["tower/adapter_config.json", "tower/adapter_model.safetensors"]


def faint(name, seed, tint=0.1):
    noise = np.random.RandomState([seed, *COLORS[name]]).normal(128, 50, (16, 16, 3))
    return fromarray((noise + tint * (np.array(COLORS[name]) - 128)).clip(0, 255).astype("uint8"))


def rows(classes=CLASSES, count=COUNT, start=0, labels=lambda name, seed: {"label": name}, tint=lambda seed: 0.1):
    seeds = range(start, start + count)
    found = [{"image": faint(name, seed, tint(seed)), **labels(name, seed)} for name in classes for seed in seeds]
    return Dataset.from_list(found).cast_column("image", Image())


QUERIES = [faint(name, 99) for name in CLASSES]


def judged(patch, before, after):
    losses = iter(torch.tensor([before, after]))
    patch.setattr(tower, "_errors_aside", lambda *_: next(losses))


def tune(base, data=None, **options):
    """The tower is kept, whether or not it helps a random model."""
    with pytest.MonkeyPatch.context() as patch:
        judged(patch, [1, 0.1], [0, 0.2])
        return fit(rows() if data is None else data, model=base.folder, tune_images=True, max_steps=1, **options)


def scores(source):
    classifier = source if isinstance(source, PromptClassifier) else PromptClassifier.from_pretrained(source)
    return classifier.predict_proba(QUERIES, CLASSES)


@pytest.fixture(scope="module")
def tuned(clip, tmp_path_factory):
    tune(clip, output_dir=(folder := tmp_path_factory.mktemp("tuned")))
    return folder


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")
def test_peft_reads_the_tower_that_the_classifier_runs(base, tmp_path):
    live = tune(base, output_dir=tmp_path)
    pixels = base.processor.image_processor(QUERIES, return_tensors="pt")["pixel_values"]
    by_peft = PeftModel.from_pretrained(base.model(), tmp_path / "tower").merge_and_unload()
    ours = PromptClassifier.from_pretrained(tmp_path).model
    expected, found, frozen = (backbone_of(one).image_features(pixels) for one in (by_peft, ours, base.model()))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert (found - frozen).abs().max() > 0.01
    torch.testing.assert_close(scores(tmp_path), scores(live))


def test_tuning_helps_on_new_images_and_says_so(clip, monkeypatch, capsys):
    """Each class has a colour or its opposite, which no linear head tells apart."""
    monkeypatch.setattr(tower, "EPOCHS", 30)
    train, test = (rows(count=60, start=start, tint=lambda seed: 0.3 * (-1) ** seed) for start in (0, 100))

    def accuracy(**options):
        answers = fit(train, model=clip.folder, max_steps=0, **options).predict(list(test["image"]))
        return np.mean(np.array(answers) == np.array(test["label"]))

    assert accuracy(tune_images=True) > accuracy() + 0.05
    assert re.search(r"images set aside.* the tuned image tower is kept", capsys.readouterr().err)


def test_the_loss_of_a_hand_worked_case():
    """Centred, the first class lies along (1, −1) and the second opposite, by their images and by their names."""
    loss = tower._Loss(torch.eye(2), [torch.eye(2, 3)], [torch.eye(2)])
    margin = 2 * 20 * (0.6 - 0.8) / math.sqrt(2)
    expected = math.log(1 + math.exp(-margin)) + 2 * (1 - 0.6)
    assert loss(torch.tensor([0]), torch.tensor([[3.0, 4.0]])).item() == pytest.approx(expected)


def test_a_cpu_tunes_only_the_last_blocks(clip, tuned, monkeypatch, tmp_path):
    def blocks(folder):
        return set(re.findall(r"layers\.(\d+)", " ".join(safetensors.torch.load_file(folder / TOWER_FILES[1]))))

    monkeypatch.setattr(tower, "BLOCKS", 1)
    tune(clip, output_dir=tmp_path)
    assert (blocks(tmp_path), blocks(tuned)) == ({"1"}, {"0", "1"})


def test_a_tower_that_does_not_help_leaves_no_trace(clip, tuned, tmp_path, monkeypatch, capsys):
    shutil.copytree(tuned, tmp_path, dirs_exist_ok=True)
    judged(monkeypatch, [1, 0.1], [1, 0.2])
    live = fit(rows(), model=clip.folder, tune_images=True, max_steps=0, output_dir=tmp_path)
    assert "the frozen image tower is kept" in capsys.readouterr().err
    assert not (tmp_path / "tower").exists()
    for one in (live, tmp_path):
        torch.testing.assert_close(scores(one), scores(fit(rows(), model=clip.folder, max_steps=0)))


def test_tokens_beyond_the_bound_are_computed_again(clip, tuned, monkeypatch):
    monkeypatch.setattr(tower, "MAX_TOKEN_BYTES", 0)
    torch.testing.assert_close(scores(tune(clip)), scores(tuned), atol=1e-3, rtol=0)


@pytest.mark.parametrize("again", ["add", "train"])
def test_no_image_that_the_tower_saw_is_held_out(tuned, again, monkeypatch, tmp_path):
    held_out, fold_without = set(), fitting.fold_without

    def recording(some, *others):
        held_out.update(some.tolist())
        return fold_without(some, *others)

    monkeypatch.setattr(fitting, "fold_without", recording)
    data = rows(count=COUNT + 1)
    if again == "add":
        add(tuned, data).save_pretrained(tmp_path)
    else:
        fit(data, start_from=tuned, max_steps=1, output_dir=tmp_path)
        assert "| 9 | " in (tmp_path / "README.md").read_text()
    assert len(Adapter.load(tuned).tower.image_ids) == 30
    assert len(held_out) == 9  # two of each class that were set aside, and a new one
    assert Adapter.load(tmp_path).tower == Adapter.load(tuned).tower


def test_the_cards_figure_is_of_the_images_set_aside(tuned):
    assert re.search(r"\| 6 \| ", (tuned / "README.md").read_text())


def test_a_test_split_leaves_out_what_the_tower_saw(tuned, cli, tmp_path):
    rows(count=COUNT + 2).to_parquet(tmp_path / "test.parquet")
    done = cli("evaluate", tuned, "--dataset", tmp_path / "test.parquet", "--json")
    assert done.json[0]["images"] == 6


@pytest.mark.filterwarnings("ignore:The parts share")
def test_adapters_compose_on_one_tower_and_else_only_linearly(clip, tuned, tmp_path):
    further = fit(rows(["owl", "lamp"]), start_from=tuned, max_steps=1)
    compose([add(tuned, rows(["boat"])), further]).save_pretrained(tmp_path)
    assert Adapter.load(tmp_path).tower == Adapter.load(tuned).tower
    assert len(PromptClassifier.from_pretrained(tmp_path).classes) == 6
    for other in (fit(rows(["owl", "lamp"]), model=clip.folder, max_steps=1), tune(clip, rows(["owl", "lamp"]))):
        with pytest.raises(ValueError, match=r"different image towers.*--method linear"):
            compose([tuned, other])
        assert compose([tuned, other], method="linear").tower is None


@pytest.mark.parametrize(
    "load",
    [
        lambda base, folder: PeftModel.from_pretrained(base.model(), folder),
        lambda base, folder: AutoPeftModel.from_pretrained(folder),
        lambda base, folder: AutoModel.from_pretrained(folder),
        lambda base, folder: base.model().load_adapter(folder),
        lambda base, folder: base.adapted().load_adapter(folder, "other"),
        lambda base, folder: pipeline("zero-shot-image-classification", folder),
    ],
)
def test_a_loader_that_would_keep_the_frozen_tower_refuses(clip, tuned, load):
    with pytest.raises(ValueError, match="image tower"):
        load(clip, str(tuned))


def test_a_tuned_model_refuses_an_adapter_of_the_frozen_one(tuned, parts):
    with pytest.raises(ValueError, match="image tower"):
        PromptClassifier.from_pretrained(tuned).model.load_adapter(parts[0], "other")


def test_every_way_to_save_takes_the_tower_along(tuned, tmp_path):
    classifier = PromptClassifier.from_pretrained(tuned)
    classifier.save_pretrained(tmp_path / "ours")
    classifier.model.save_pretrained(tmp_path / "peft")
    for one in (tmp_path / "ours", tmp_path / "peft", pickle.loads(pickle.dumps(classifier))):
        torch.testing.assert_close(scores(one), scores(tuned))


@pytest.mark.filterwarnings("ignore:The base model .* is no Hub id")
def test_the_hub_gets_the_tower_and_loses_it_with_its_adapter(tuned, parts, hub):
    PromptClassifier.from_pretrained(tuned).push_to_hub("me/signs")
    torch.testing.assert_close(scores("me/signs"), scores(tuned))
    PromptClassifier.from_pretrained(parts[0]).push_to_hub("me/signs")
    assert not set(TOWER_FILES) & set(hub.files("me/signs"))


def test_a_missing_or_changed_tower_is_refused(tuned, tmp_path):
    shutil.copytree(tuned, tmp_path, dirs_exist_ok=True)
    tensors = safetensors.torch.load_file(weights := tmp_path / TOWER_FILES[1])
    safetensors.torch.save_file({name: 2 * tensor for name, tensor in tensors.items()}, weights)
    with pytest.raises(ValueError, match="damaged"):
        PromptClassifier.from_pretrained(tmp_path)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="tower"):
        PromptClassifier.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (lambda name, seed: {"labels": [name, "bright"][: 1 + seed % 2] * (seed > 0)}, {}),
        (lambda name, seed: {"kind": name, "age": ["young", "old"][seed % 2]}, {"label_column": ["kind", "age"]}),
    ],
    ids=["tags", "columns"],
)
def test_tags_and_columns_are_tuned_and_judged(clip, labels, options, monkeypatch, tmp_path):
    losses, errors_aside = [], tower._errors_aside

    def falling(*inputs):
        losses.append(errors_aside(*inputs)[1])
        return torch.full((2,), -len(losses))

    monkeypatch.setattr(tower, "_errors_aside", falling)
    live = fit(rows(labels=labels), model=clip.folder, tune_images=True, max_steps=1, output_dir=tmp_path, **options)
    assert min(losses) > 0
    assert losses[0] != losses[1]
    assert json.loads((tmp_path / TOWER_FILES[0]).read_text())["peft_type"] == "LORA"
    assert PromptClassifier.from_pretrained(tmp_path).predict(QUERIES) == live.predict(QUERIES)


def test_refusals_come_before_any_work(clip, tuned, empty_cache):
    with pytest.raises(ValueError, match="4 images a class"):
        tune(clip, shots=3)
    with pytest.raises(ValueError, match="--from"):
        fit(rows(), start_from=tuned, tune_images=True)
    assert not (empty_cache / "images").exists()

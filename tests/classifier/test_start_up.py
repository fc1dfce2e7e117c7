"""What `predict` leaves out to start soon, and how it shares its work."""

import shutil
import subprocess
import sys

import pytest
import tiny
import transformers
from tiny import picture

from peft_empl import PromptClassifier


@pytest.fixture
def text_layers(monkeypatch):
    """Of each model that is loaded."""
    counts, load = [], transformers.AutoModel.from_pretrained

    def counting(*args, **options):
        loaded = load(*args, **options)
        model = loaded[0] if options.get("output_loading_info") else loaded
        counts.append(len(model.text_model.encoder.layers))
        return loaded

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", counting)
    return counts


@pytest.mark.usefixtures("empty_cache")
def test_the_text_tower_is_loaded_only_for_texts_that_are_new(trained, cli, tmp_path, text_layers):
    picture("cat", 99).save(image := tmp_path / "a.png")
    first = cli("predict", trained, image, "--json").json
    text_layers.clear()
    assert cli("predict", trained, image, "--json").json == first
    assert text_layers == [0]
    for flags in (["--classes", "cat", "owl"], ["--samples", 2]):
        text_layers.clear()
        assert (cli("predict", trained, image, *flags).code, text_layers[-1]) == (0, 3)


def test_a_text_tower_that_changed_on_the_disk_is_noticed(clip, cli, tmp_path):
    base = tiny.Base(str(shutil.copytree(clip.folder, tmp_path / "base")))
    base.train(tmp_path / "out")
    picture("cat", 99).save(image := tmp_path / "a.png")
    assert cli("predict", tmp_path / "out", image).code == 0
    model = base.model()
    model.text_model.encoder.layers[0].mlp.fc2.weight.data.neg_()
    model.save_pretrained(base.folder)
    assert "another base model" in cli("predict", tmp_path / "out", image).err


def test_the_vision_tower_is_checked_once_until_it_changes(clip, tmp_path, monkeypatch):
    base = tiny.Base(str(shutil.copytree(clip.folder, tmp_path / "base")))
    base.train(tmp_path / "out")
    image = picture("cat", 99)
    first = PromptClassifier.from_pretrained(tmp_path / "out").predict_proba(image)
    with monkeypatch.context() as patch:
        patch.delattr("peft_empl.backbones.identity.response")
        assert (PromptClassifier.from_pretrained(tmp_path / "out").predict_proba(image) == first).all()

    in_memory, on_the_disk = PromptClassifier.from_pretrained(tmp_path / "out"), base.model()
    for model in (in_memory.model, on_the_disk):
        model.vision_model.post_layernorm.weight.requires_grad_(False).neg_()
    on_the_disk.save_pretrained(base.folder)
    for classifier in (in_memory, PromptClassifier.from_pretrained(tmp_path / "out")):
        with pytest.raises(ValueError, match="vision tower has changed"):
            classifier.predict(image)


def test_predict_imports_neither_datasets_nor_the_trainer(parts, tmp_path):
    picture("cat", 99).save(image := tmp_path / "a.png")
    code = "import sys; from peft_empl.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "predict", parts[0], image], capture_output=True, text=True)
    assert done.stdout.startswith(f"{image}\tcat")
    assert not {"datasets", "transformers.trainer", "peft_empl.training"} & set(done.stdout.split())

"""An export against the classifier that it came from."""

import base64
import importlib.util
import io
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from PIL import Image
from tiny import CLASSES, COLORS, ROOT, classifier_of, picture, write_folder

from peft_empl import PromptClassifier, compose, fit
from peft_empl.data.features import DECODING_MARGIN
from peft_empl.data.images import open_image
from peft_empl.export import script

IMAGES = [picture(name, seed) for name in COLORS for seed in (1, 99)]


def outputs(folder, images=IMAGES):
    config = json.loads((folder / "preprocessor_config.json").read_text())
    return script.load(folder / "model.onnx", int8=False)(np.stack([script.preprocess(one, config) for one in images]))


def run_script(folder, *images, **environment):
    """With torch and the package out of reach."""
    code = "import runpy, sys; sys.modules.update(torch=None, peft_empl=None); del sys.argv[0]; "
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", code, folder / "predict.py", *images]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=os.environ | environment)


@pytest.fixture
def export(cli, tmp_path):
    def run(adapter, *flags):
        outcome = cli("export", adapter, "--output_dir", tmp_path / "export", *flags)
        assert outcome.code == 0, outcome.err
        return tmp_path / "export"

    return run


def endpoint(folder):
    """As the inference toolkit opens a repository's handler."""
    spec = importlib.util.spec_from_file_location("handler", folder / "handler.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.EndpointHandler(str(folder))


def assert_same(folder, classifier, classes=None):
    assert json.loads((folder / "labels.json").read_text()) == (classes or classifier.classes)
    for images in (IMAGES, IMAGES[:1]):
        found = torch.tensor(outputs(folder, images)[0])
        torch.testing.assert_close(found, classifier.predict_proba(images, classes), atol=1e-4, rtol=0)


def test_trained_and_new_names_and_none(trained, export, tmp_path):
    classes, classifier = [*CLASSES, "owl"], PromptClassifier.from_pretrained(trained)
    folder = export(trained, "--classes", *classes, "--allow_none")
    assert_same(folder, classifier, classes)
    answers = classifier.predict(IMAGES, classes, allow_none=True)
    assert outputs(folder)[1].tolist() == [answer is None for answer in answers]
    assert {None, "cat"} <= set(answers)
    assert str(ROOT).encode() not in (folder / "model.onnx").read_bytes()

    files = [tmp_path / f"{number}.png" for number in range(len(IMAGES))]
    for image, file in zip(IMAGES, files, strict=True):
        image.save(file)
    (tmp_path / "notes.png").write_text("no image")
    done = run_script(folder, tmp_path / "notes.png", *files)
    assert done.stdout.splitlines() == [f"{f}\t{a or '(none of these)'}" for f, a in zip(files, answers, strict=True)]
    assert (done.returncode, done.stderr.strip()) == (1, f"error: cannot read {tmp_path}/notes.png: it is not an image")

    handler, cat = endpoint(folder), IMAGES[answers.index("cat")]
    cat.save(buffer := io.BytesIO(), "PNG")
    text = base64.b64encode(buffer.getvalue()).decode()
    expected = [one | {"score": pytest.approx(one["score"], abs=1e-4)} for one in classifier(cat, classes)]
    for image in (cat, buffer.getvalue(), text, f"data:image/png;base64,{text}"):
        assert json.loads(json.dumps(handler({"inputs": image}))) == expected
    both = handler({"inputs": [text, IMAGES[answers.index(None)]], "parameters": {"top_k": 1}})
    assert both == [expected[:1], [{"label": "(none of these)", "score": 1.0}]]
    with pytest.raises((ValueError, OSError)):
        handler({"inputs": str(files[0])})
    assert (folder / "requirements.txt").read_text().split() == ["numpy", "onnxruntime", "pillow"]


@pytest.mark.parametrize("name", ["format-1", "format-2/product"])
def test_composites_and_products(clip, export, name):
    adapter = ROOT / "tests/fixtures" / name
    classifier = PromptClassifier.from_pretrained(adapter, base_model=clip.folder)
    folder = export(adapter, "--base_model", clip.folder, "--allow_none")
    assert_same(folder, classifier)
    assert outputs(folder)[1].tolist() == [answer is None for answer in classifier.predict(IMAGES, allow_none=True)]


def test_multi_label(clip, export, tmp_path):
    data = [{"image": picture(name, n), "tags": [name, "thing"][: 1 + n % 2]} for name in CLASSES for n in range(4)]
    classifier = classifier_of(clip.train(tmp_path / "tags", data))
    assert_same(folder := export(tmp_path / "tags"), classifier)
    IMAGES[0].save(tmp_path / "a.png")
    labels = ", ".join(classifier.predict(IMAGES[0])) or "(none of these)"
    assert run_script(folder, tmp_path / "a.png").stdout == f"{tmp_path / 'a.png'}\t{labels}\n"


@pytest.mark.parametrize("size", [(16, 16), (37, 22), (21, 50), (5, 9)])
def test_the_script_reads_an_image_as_we_do(base, tmp_path, size):
    image = Image.fromarray(np.random.RandomState(0).randint(0, 256, (*size, 4), np.uint8))
    (exif := Image.Exif())[0x0112] = 6
    image.save(tmp_path / "a.png", exif=exif)
    processor = base.processor.image_processor
    expected = processor(open_image(tmp_path / "a.png"), return_tensors="np")["pixel_values"][0]
    found = script.read(tmp_path / "a.png", json.loads(processor.to_json_string()))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_script_lays_white_on_black_and_tells_of_further_pages(trained, export, tmp_path):
    folder, icon = export(trained), Image.new("RGBA", (16, 16))
    icon.paste("white", (4, 4, 12, 12))
    icon.save(tmp_path / "icon.png")
    config = json.loads((folder / "preprocessor_config.json").read_text())
    found = runpy.run_path(folder / "predict.py")["read"](tmp_path / "icon.png", config)
    np.testing.assert_array_equal(found, script.preprocess(icon.convert("RGB"), config))

    IMAGES[0].save(tmp_path / "pages.tif", save_all=True, append_images=[IMAGES[1].copy()])
    done = run_script(folder, tmp_path / "icon.png", tmp_path / "pages.tif")
    assert done.returncode == 0
    assert f"first page or frame of files with several: 1, such as {tmp_path / 'pages.tif'}" in done.stderr


def test_in_int8_the_script_decodes_a_large_jpeg_as_we_do(clip, tmp_path, monkeypatch):
    Image.fromarray(np.random.RandomState(0).randint(0, 256, (300, 400, 3), np.uint8)).save(tmp_path / "a.jpg")
    monkeypatch.setattr(script, "INT8", True)
    processor = clip.processor.image_processor
    expected = processor(open_image(tmp_path / "a.jpg", DECODING_MARGIN * 16), return_tensors="np")["pixel_values"][0]
    found = script.read(tmp_path / "a.jpg", json.loads(processor.to_json_string()))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_int8_calibrates_on_half_of_a_small_pile_and_compares_on_the_rest(parts, cli, tmp_path):
    (pile := tmp_path / "pile").mkdir()
    for name in ("cat", "golden_retriever"):
        for seed in range(10):
            picture(name, seed).save(pile / f"{name}-{seed}.png")
    outcome = cli("export", parts[0], "--int8", "--dataset", pile, "--output_dir", tmp_path / "export")
    assert outcome.out.startswith("Int8 agrees with the float model on 10 of 10 other images"), outcome.err
    assert b"QuantizeLinear" in (tmp_path / "export/model.onnx").read_bytes()
    files = sorted(pile.iterdir())
    printed = run_script(tmp_path / "export", pile, ONEDNN_MAX_CPU_ISA="AVX2").stdout
    assert printed.splitlines() == [f"{f}\t{f.stem[:-2]}" for f in files]
    tensors = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "export/model.onnx").graph.initializer)
    # Two products of 255 and 64 still fit into 16 bits.
    assert max(np.abs(one.astype(int)).max() for one in tensors if one.dtype == np.int8 and one.ndim == 2) in (63, 64)


def test_a_products_views_stay_apart_and_a_killed_export_is_whole(clip, parts, export, hub, tmp_path, monkeypatch):
    adapter, pushing = ROOT / "tests/fixtures/format-2/product", ["--push_to_hub", "--hub_model_id", "me/graph"]
    product = PromptClassifier.from_pretrained(adapter, base_model=clip.folder)
    for name in ("deep/猫.png", "@eaDir/thumbnail.png", ".hidden.png"):
        (tmp_path / "pile" / name).parent.mkdir(parents=True, exist_ok=True)
        IMAGES[0].save(tmp_path / "pile" / name)
    image = tmp_path / "pile/deep/猫.png"
    folder = export(parts[0])
    with monkeypatch.context() as patch:  # after the old graph has gone, and before the first new file comes
        patch.setattr(os, "replace", lambda *paths: sys.exit(0) if "labels" in str(paths) else os.rename(*paths))
        export(adapter, "--base_model", clip.folder)
    assert not (folder / "model.onnx").exists()
    by_view = [f"{view}={product.predict(image, view=view)}" for view in product.views]
    printed = run_script(folder, tmp_path / "pile", PYTHONIOENCODING="ascii").stdout
    assert printed == "\t".join([str(image).replace("猫", "\\u732b"), product.predict(image), *by_view]) + "\n"

    HfApi().create_repo("me/graph")
    HfApi().upload_folder(folder_path=folder / ".pending", repo_id="me/graph", ignore_patterns=".*")
    export(parts[0], *pushing)
    assert sorted(os.listdir(folder)) == sorted(hub.files("me/graph"))
    assert not (folder / "views.json").exists()
    assert run_script(folder, image).stdout == f"{image}\tcat\n"


def test_int8_takes_a_head_too_large_for_the_exporters_own_folding(clip, cli, tmp_path):
    """The exporter leaves a constant of over 8,192 numbers unfolded if two nodes read it."""
    fit(pile := write_folder(tmp_path / "pile"), model=clip.folder, max_steps=0, output_dir=tmp_path / "adapter")
    flags = ["--int8", "--dataset", pile, "--allow_none", "--classes", *CLASSES, *(f"n{n}" for n in range(400))]
    outcome = cli("export", tmp_path / "adapter", *flags, "--output_dir", tmp_path / "export")
    assert outcome.code == 0, outcome.err
    expected = PromptClassifier.from_pretrained(tmp_path / "adapter").predict_proba(IMAGES[:6], flags[5:])
    assert outputs(tmp_path / "export", IMAGES[:6])[0].argmax(1).tolist() == expected.argmax(1).tolist()


def test_a_push_uploads_every_file_with_its_card_and_an_edited_script_stops_the_next(parts, export, cli, hub, tmp_path):
    compose(parts).save_pretrained(tmp_path / "all")
    folder = export(tmp_path / "all", "--push_to_hub", "--hub_model_id", "me/graph", "--license", "mit")
    names = {"model.onnx", "labels.json", "preprocessor_config.json", "predict.py", "README.md"}
    names |= {"handler.py", "requirements.txt"}
    assert set(hub.files("me/graph")) == {path.name for path in folder.iterdir()} == names
    assert hub.files("me/graph")["model.onnx"] == (folder / "model.onnx").read_bytes()
    card = ModelCard(hub.files("me/graph")["README.md"].decode())
    assert (card.data.license, "python predict.py image.jpg" in card.text) == ("mit", True)

    (folder / "predict.py").write_text(edited := (folder / "predict.py").read_text() + "# my line\n")
    outcome = cli("export", "not opened yet", "--output_dir", folder)
    assert (outcome.code, "predict.py in" in outcome.err, (folder / "predict.py").read_text()) == (1, True, edited)


def test_what_cannot_be_exported_is_named_and_nothing_is_written(clip, parts, cli, tmp_path):
    clip.train(tmp_path / "sampled", prediction_samples=2, max_steps=0)
    clip.train(tmp_path / "bare", class_statistics=False, max_steps=1)
    for words, message in [
        ([tmp_path / "sampled"], "Sampled prediction"),
        ([tmp_path / "bare", "--allow_none"], "needs class statistics"),
        ([parts[0], "--int8"], "pass `--dataset`"),
        ([clip.folder], "no classes"),
    ]:
        assert message in cli("export", *words, "--output_dir", tmp_path / "out").err
    assert not (tmp_path / "out").exists()
    (tmp_path / "predict.py").write_text("mine")
    assert "not an export's" in cli("export", parts[0], "--output_dir", tmp_path).err
    assert (tmp_path / "predict.py").read_text() == "mine"

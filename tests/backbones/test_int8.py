"""Int8, against the stock float32 tower."""

import pickle
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from tiny import CLASSES, picture, rows, write_folder
from torch import nn

from peft_empl import PromptClassifier, fit
from peft_empl.backbones import backbone_of, engines, int8, runtimes
from peft_empl.cache import cache_root, cache_size, clear_cache

IMAGES = [picture(name, 99) for name in CLASSES]


def assert_rounded(found, exact):
    """Near, but not the same: float32 would pass the first check too."""
    assert F.cosine_similarity(found, exact).min() > 0.999
    assert (found - exact).abs().max() > 1e-4


def embed(base, **options):
    return PromptClassifier.from_pretrained(base.folder, "cpu", "int8", **options).embed(IMAGES)


@torch.no_grad()
def stock_features(base):
    return F.normalize(base.model().get_image_features(base.inputs()["pixel_values"]).pooler_output)


@pytest.mark.parametrize(("has_units", "other"), [(False, "openvino"), (True, "onnxruntime")])
def test_each_runtime_alone_gives_nearly_the_stock_features(base, monkeypatch, has_units, other):
    monkeypatch.setattr(engines, "has_int8_units", lambda: has_units)
    monkeypatch.setitem(sys.modules, other, None)
    assert_rounded(embed(base), stock_features(base))


def test_an_adapter_opens_in_the_other_precision(clip, tmp_path):
    scores = {}
    for made in ("float32", "int8"):
        classifier = fit(rows(), model=clip.folder, max_steps=0, device="cpu", dtype=made, output_dir=tmp_path / made)
        for opened in ("float32", "int8"):
            reopened = PromptClassifier.from_pretrained(tmp_path / made, "cpu", opened)
            assert reopened.predict(IMAGES) == CLASSES
            scores[made, opened] = tuple(reopened.predict_proba(IMAGES).flatten().tolist())
    assert len(set(scores.values())) == 4  # so neither read the other's features from the cache
    assert {weight.dtype for weight in classifier.model.text_model.encoder.parameters()} == {torch.float32}
    assert_rounded(pickle.loads(pickle.dumps(classifier)).embed(IMAGES), stock_features(clip))


def test_every_command_that_reads_images_reads_them_in_int8(clip, cli, tmp_path, monkeypatch):
    used, runner = set(), engines.Engine.runner
    monkeypatch.setattr(engines.Engine, "runner", lambda self, *more: used.add(self.dtype) or runner(self, *more))
    first, second = tmp_path / "first", tmp_path / "second"
    commands = [
        ["train", "--model", clip.folder, "--max_steps", 1, "--output_dir", first, "--dataset"],
        ["train", "--from", first, "--max_steps", 1, "--output_dir", second, "--dataset"],
        ["add", first, "--output_dir", tmp_path / "added", "--dataset"],
        ["check", "--model", clip.folder, "--dataset"],
        ["evaluate", first, "--dataset"],
        ["compose", first, second, "--weights", "auto", "--output_dir", tmp_path / "both", "--dataset"],
        ["predict", first],
    ]
    for number, words in enumerate(commands):
        used.clear()
        images = write_folder(tmp_path / str(number), start=1000 + 4 * number)  # which no cache has
        outcome = cli(*words, images, "--dtype", "int8", "--device", "cpu")
        assert (outcome.code, used) == (0, {torch.int8}), (words, outcome.err)


def test_the_tower_is_converted_once_and_again_if_it_is_damaged(clip, other_clip, tmp_path, monkeypatch):
    expected = embed(clip)
    shutil.copytree(cache_root() / "towers", towers := tmp_path / "towers")
    monkeypatch.setenv("PEFT_EMPL_CACHE", str(tmp_path))
    for file in towers.glob("*/tower.onnx"):  # amid the weights, so that it still loads
        content = file.read_bytes()
        middle = content.rindex(b"vision.post_layernorm.weight") + 60
        file.write_bytes(content[:middle] + bytes(16) + content[middle + 16 :])
    monkeypatch.setattr(runtimes, "MAX_BYTES_IN_ONE_FILE", 0)  # as for a very large tower
    assert torch.equal(embed(clip), expected)
    assert list(towers.glob("*/tower.onnx.data"))

    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert torch.equal(embed(clip), expected)
    with pytest.raises(ValueError, match=r"pip install 'peft-empl\[int8\]'"):
        embed(other_clip)
    clear_cache()
    assert not towers.exists()


def test_what_int8_cannot_do_is_named(clip, cli, tmp_path, monkeypatch, empty_cache):
    check = ["check", "--dataset", write_folder(tmp_path / "a"), "--model", clip.folder, "--dtype", "int8"]
    assert "on the CPU only" in cli(*check, "--device", "meta").err
    assert "leave out `--backend`" in cli(*check, "--device", "cpu", "--backend", "torch").err
    for runtime in ("onnxruntime", "openvino"):
        monkeypatch.setitem(sys.modules, runtime, None)
    assert "pip install 'peft-empl[int8]'" in cli(*check, "--device", "cpu").err
    assert cache_size()[0] == 0


@pytest.mark.parametrize("trouble", ["a loud channel", "a LoRA", "pixels unlike the photos"])
@torch.no_grad()
def test_quantising_copes_with(base, trouble):
    torch.manual_seed(0)
    model, pixels = base.model(), base.inputs()["pixel_values"]
    if trouble == "a loud channel":  # as trained towers have
        block = model.vision_model.encoder.layers[0]
        block.layer_norm2.weight[0] *= 100
        block.layer_norm2.bias[0] *= 100
        block.mlp.fc1.weight[:, 0] /= 100
    elif trouble == "a LoRA":
        inject_adapter_in_model(LoraConfig(target_modules=["q_proj"], init_lora_weights=False), model)
    else:
        pixels = 10 * torch.randn_like(pixels)
    stock = model.get_image_features(pixels).pooler_output
    assert_rounded(
        int8.quantised(backbone_of(model).tower(()), [int8.sample_pixels(base.processor.image_processor)])(pixels),
        stock,
    )
    assert torch.equal(model.get_image_features(pixels).pooler_output, stock)


def test_calibration_is_in_the_models_own_pixel_range(clip, siglip):
    wide, narrow = (int8.sample_pixels(one.processor.image_processor) for one in (clip, siglip))
    assert narrow.abs().max() <= 1 < 1.5 < wide.abs().max()


def test_a_tower_that_int8_moves_too_far_is_refused(clip, monkeypatch, empty_cache):
    monkeypatch.setattr(int8, "WEIGHT_LEVELS", 1)
    with pytest.raises(ValueError, match=r"cosine of 0\.\d+ with the exact"):
        embed(clip)
    assert not list(empty_cache.rglob("tower.onnx"))


@torch.no_grad()
def test_the_zeros_of_a_sparse_input_add_no_error():
    linear, tokens = nn.Linear(1000, 1, bias=False), torch.zeros(1, 1, 1000)
    linear.weight.fill_(1)
    tokens[..., :2] = torch.tensor([-0.17, 9])
    layer = int8.Int8Linear(linear, nn.Parameter(torch.ones(1000)), torch.zeros(1000))
    assert layer(tokens).item() == pytest.approx(8.83, abs=0.04)

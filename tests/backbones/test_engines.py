"""The fast ways to run the image tower, against the stock model."""

import pickle
import sys

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from tiny import CLASSES, ROOT, picture, rows, write_folder

from peft_empl import PromptClassifier, fit
from peft_empl.adapter.opening import as_adapter, open_model
from peft_empl.backbones import backbone_of, engines
from peft_empl.backbones.engines import PackedLinear, fuse
from peft_empl.cache import cache_size

IMAGES = [picture(name, 99) for name in CLASSES]


@pytest.fixture
def _with_units(monkeypatch):
    monkeypatch.setattr(engines, "has_bfloat16_units", lambda device: True)
    monkeypatch.setattr(engines, "MIN_WIDTH_FOR_BFLOAT16", 0)


@pytest.mark.parametrize("blocks", [(), (1,), (1, 2)])
@torch.no_grad()
def test_the_tower_gives_the_stock_features(base, blocks):
    model, pixels = base.model(), base.inputs()["pixel_values"]
    stock = model.get_image_features(pixels, output_hidden_states=True)
    means = [F.layer_norm(stock.hidden_states[block], (32,)).mean(1) for block in blocks]
    torch.testing.assert_close(backbone_of(model).tower(blocks)(pixels), torch.cat([stock.pooler_output, *means], 1))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
@pytest.mark.parametrize("with_lora", [False, True])
@torch.no_grad()
def test_fused_layers_give_the_stock_features_and_leave_the_model_alone(base, with_lora):
    model, pixels = base.model(), base.inputs()["pixel_values"]
    if with_lora:
        inject_adapter_in_model(LoraConfig(target_modules=["fc1"], init_lora_weights=False), model)
    stock = model.get_image_features(pixels).pooler_output
    tower = backbone_of(model).tower(()).converted(torch.float32)
    fuse(tower.vision.encoder.layers, tower.vision.config.hidden_act)
    assert isinstance(tower.vision.encoder.layers[0].mlp.fc2, PackedLinear)
    torch.testing.assert_close(tower(pixels), stock)
    assert not any(isinstance(module, PackedLinear) for module in model.modules())
    assert torch.equal(model.get_image_features(pixels).pooler_output, stock)


@pytest.mark.usefixtures("_with_units")
def test_the_default_is_bfloat16_for_the_images_alone(trained):
    fast, exact = (PromptClassifier.from_pretrained(trained, "cpu", dtype) for dtype in (None, "float32"))
    assert 0 < (fast.embed(IMAGES) - exact.embed(IMAGES)).abs().max() < 0.02
    assert {weight.dtype for weight in fast.model.vision_model.parameters()} == {torch.float32}
    for classifier in (fast, exact):
        assert torch.equal(pickle.loads(pickle.dumps(classifier)).embed(IMAGES), classifier.embed(IMAGES))


@pytest.mark.usefixtures("empty_cache")
def test_without_units_the_default_is_exact_and_shares_float32s_cache(base, monkeypatch):
    monkeypatch.setattr(engines, "has_bfloat16_units", lambda device: False)
    monkeypatch.setattr(engines, "MIN_WIDTH_FOR_BFLOAT16", 0)
    fast, stock = (open_model(base.folder, "cpu", dtype)[1] for dtype in (None, "float32"))
    assert (bool(fast.engine), stock.engine) == (True, None)
    torch.testing.assert_close(next(fast.encode(IMAGES)), next(stock.encode(IMAGES)))
    assert fast.cache().folder == stock.cache().folder


@pytest.mark.usefixtures("_with_units")
def test_format_1_stays_in_float32(clip):
    options = {"adapter": ROOT / "tests/fixtures/format-1", "device": "cpu", "base_model": clip.folder}
    default, exact = (PromptClassifier.from_pretrained(**options, dtype=dtype) for dtype in (None, "float32"))
    assert torch.equal(default.predict_proba(IMAGES), exact.predict_proba(IMAGES))


@pytest.mark.usefixtures("_with_units", "empty_cache")
def test_training_encodes_fast_too_and_the_paths_share_no_features(clip):
    fast, exact = (
        as_adapter(fit(rows(), model=clip.folder, max_steps=0, device="cpu", dtype=dtype)).parts[0].images.statistics
        for dtype in (None, "float32")
    )
    assert 0 < (fast.means - exact.means).abs().max() < 0.02


@pytest.mark.usefixtures("_with_units")
def test_the_copy_follows_the_models_weights(clip):
    classifier = PromptClassifier.from_pretrained(clip.folder, "cpu")
    before = classifier.embed(IMAGES)
    classifier.model.visual_projection.weight.neg_()
    torch.testing.assert_close(classifier.embed(IMAGES), -before)


@pytest.mark.parametrize(("dtype", "size"), [("float32", (400, 300)), ("bfloat16", (100, 75))])
def test_only_half_precision_decodes_a_jpeg_smaller(clip, tmp_path, monkeypatch, dtype, size):
    Image.new("RGB", (400, 300)).save(tmp_path / "a.jpg")
    decoded = []
    monkeypatch.setattr("peft_empl.data.images.as_displayed", lambda image, _: decoded.append(image.size) or image)
    PromptClassifier.from_pretrained(clip.folder, dtype=dtype).embed(tmp_path / "a.jpg")
    assert decoded == [size]


def test_openvino_gives_the_same_scores_and_converts_once(trained, empty_cache, monkeypatch):
    def scores(backend):
        return PromptClassifier.from_pretrained(trained, "cpu", "float32", backend=backend).predict_proba(IMAGES)

    torch.testing.assert_close(scores("openvino"), scores("torch"), atol=1e-4, rtol=0)
    (weights,) = empty_cache.glob("towers/*/tower.bin")
    weights.write_bytes(weights.read_bytes()[:100])
    torch.testing.assert_close(scores("openvino"), scores("torch"), atol=1e-4, rtol=0)
    monkeypatch.delattr("openvino.convert_model")
    torch.testing.assert_close(scores("openvino"), scores("torch"), atol=1e-4, rtol=0)
    assert sys.modules["openvino_telemetry"] is None


def test_without_the_extra_the_error_gives_the_command(clip, cli, tmp_path, monkeypatch, empty_cache):
    monkeypatch.setitem(sys.modules, "openvino", None)
    outcome = cli("check", "--dataset", write_folder(tmp_path / "a"), "--model", clip.folder, "--backend", "openvino")
    assert (outcome.code, cache_size()[0]) == (1, 0)
    assert "pip install 'peft-empl[openvino]'" in outcome.err

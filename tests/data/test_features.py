import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from PIL import Image
from tiny import picture

from peft_empl.backbones import backbone_of
from peft_empl.data.features import ImageEncoder, _advise_int8, id_of
from peft_empl.data.images import UnreadableImageError, content_key

IMAGES = [picture("cat", seed) for seed in range(20)]

pytestmark = pytest.mark.usefixtures("empty_cache")


def encode(model, processor, images=IMAGES):
    """The features, and how many images the tower saw."""
    seen = []
    with model.vision_model.register_forward_hook(lambda _, __, output: seen.append(len(output[0]))):
        return ImageEncoder(backbone_of(model), processor).encode_cached(images, progress=False).features, sum(seen)


def test_an_image_is_encoded_once(base):
    model, processor = base.model(), base.processor.image_processor
    expected = model.get_image_features(**processor(IMAGES, return_tensors="pt"), output_hidden_states=True)
    tokens = torch.nn.functional.layer_norm(expected.hidden_states[1], [32])
    assert encode(model, processor, IMAGES[:5] * 2)[1] == 5
    features, count = encode(base.model(), processor)
    assert count == 15
    torch.testing.assert_close(features, torch.cat([expected.pooler_output, tokens.mean(1)], 1))
    assert encode(model, processor)[1] == 0


def test_the_key_is_the_content_not_the_path(clip, tmp_path):
    model, processor = clip.model(), clip.processor.image_processor
    IMAGES[0].save(tmp_path / "a.png")
    encode(model, processor, [tmp_path / "a.png"])
    assert encode(model, processor, [shutil.copy(tmp_path / "a.png", tmp_path / "b.png")])[1] == 0
    IMAGES[1].save(tmp_path / "a.png")
    assert encode(model, processor, [tmp_path / "a.png"])[1] == 1


def test_other_weights_dtype_or_preprocessing_are_encoded_anew(clip, other_clip):
    processor, with_lora = clip.processor.image_processor, clip.model()
    inject_adapter_in_model(LoraConfig(target_modules=["q_proj"], init_lora_weights=False), with_lora.vision_model)
    for model in (clip.model(), other_clip.model(), clip.model(dtype=torch.bfloat16), with_lora):
        assert encode(model, processor)[1] == len(IMAGES)
    assert encode(clip.model(), type(processor).from_pretrained(clip.folder, do_normalize=False))[1] == len(IMAGES)


def test_damaged_entries_are_encoded_again(clip, empty_cache):
    expected, _ = encode(clip.model(), clip.processor.image_processor)
    emptied, cut, flipped, *_ = (path for path in empty_cache.rglob("*") if path.is_file())
    emptied.write_bytes(b"")
    cut.write_bytes(cut.read_bytes()[:-4])
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"\x7f")
    features, count = encode(clip.model(), clip.processor.image_processor)
    assert count == 3
    torch.testing.assert_close(features, expected)


def test_an_interrupted_encoding_resumes(clip, tmp_path):
    (tmp_path / "bad.png").write_text("no image")
    with pytest.raises(UnreadableImageError):
        encode(clip.model(), clip.processor.image_processor, [*IMAGES[:15], tmp_path / "bad.png", *IMAGES[15:]])
    assert encode(clip.model(), clip.processor.image_processor)[1] == len(IMAGES) - 15


@pytest.fixture
def advice(clip, tmp_path, monkeypatch, recwarn):
    """How often int8 has been advised after this run, in which a batch through the tower takes 20 seconds."""
    _advise_int8.cache_clear()
    batches, real = [], ImageEncoder.encode_pixels
    monkeypatch.setattr(ImageEncoder, "encode_pixels", lambda *given: batches.append(1) or real(*given))
    monkeypatch.setattr("peft_empl.data.features.time", SimpleNamespace(perf_counter=lambda: 20 * len(batches)))
    for seed in range(160):
        picture("cat", seed).save(tmp_path / f"{seed}.png")

    def after(files, batches=None, has_avx2=True):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": has_avx2})
        encoder = ImageEncoder(backbone_of(clip.model()), clip.processor.image_processor)
        list(itertools.islice(encoder.encode([tmp_path / f"{seed}.png" for seed in range(files)]), batches))
        return sum("--dtype int8" in str(warning.message) for warning in recwarn)

    return after


def test_a_long_run_is_told_of_int8_early_and_once(advice):
    assert advice(160, batches=2) == 1
    assert advice(160) == 1


def test_int8_is_not_advised_in_vain(advice):
    assert advice(24) == 0
    assert advice(160, has_avx2=False) == 0
    assert advice(160) == 0  # the cache has them


def test_runs_may_share_the_cache(clip):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(
            lambda model: encode(model, clip.processor.image_processor)[0], [clip.model() for _ in range(4)]
        )
    for features in others:
        torch.testing.assert_close(features, first)


def test_only_a_file_with_transparency_loses_its_earlier_entry(clip, tmp_path):
    """Releases that laid everything on white kept each feature under the file's content key."""
    icon, files = Image.new("RGBA", (16, 16)), [tmp_path / "icon.png", tmp_path / "photo.png"]
    icon.paste("white", (4, 4, 12, 12))
    icon.save(files[0])
    IMAGES[0].save(files[1])
    encoder = ImageEncoder(backbone_of(clip.model()), clip.processor.image_processor)
    for file in files:
        encoder.cache().put(content_key(file), torch.zeros(encoder.size))
    encoded = encoder.encode_cached(files, progress=False)
    assert encoded.features.any(1).tolist() == [True, False]
    assert encoded.ids.tolist() == [id_of(content_key(file)) for file in files]


def test_one_warning_counts_the_files_with_further_pages_even_from_the_cache(clip, tmp_path):
    for name in ("a.tif", "b.gif", "c.webp", "d.png", "phone.mpo"):
        IMAGES[0].save(tmp_path / name, save_all=True, append_images=[picture("owl")])
    IMAGES[0].save(tmp_path / "single.tif")
    encoder = ImageEncoder(backbone_of(clip.model()), clip.processor.image_processor)
    for encoding in (encoder.encode_cached, encoder.encode_cached, lambda files: list(encoder.encode(files))):
        with pytest.warns(UserWarning, match=r"first page or frame of 4 files.*a\.tif") as caught:
            encoding(sorted(tmp_path.glob("*.*")))
        assert len(caught) == 1

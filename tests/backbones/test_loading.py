"""Opening a base model from the Hub, and from its cache."""

import io
import json
import logging
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub import CommitOperationAdd, HfApi
from tiny import rows
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from peft_empl import PromptClassifier, add, compose
from peft_empl.backbones import backbone_of, loading
from peft_empl.backbones.identity import fingerprint, reduced_precision
from peft_empl.backbones.loading import commit_of, find_tokenizer, load_base_model, load_processor


@pytest.fixture(autouse=True)
def _forget_earlier_hubs(monkeypatch):
    monkeypatch.setattr(transformers.utils.hub, "_hf_api", None, raising=False)  # it keeps its first endpoint
    monkeypatch.setattr(loading, "_silent_since", {})


def files_of(base):
    return {path.name: path.read_bytes() for path in Path(base.folder).iterdir()}


def publish(files):
    HfApi().create_repo("me/clip", exist_ok=True)
    operations = [CommitOperationAdd(*file) for file in files.items()]
    return HfApi().create_commit("me/clip", operations, commit_message="Weights").oid


def has_weights_of(model, base):
    return torch.equal(model.text_projection.weight, base.model().text_projection.weight)


def test_a_commit_is_known_and_loads_again_after_main_has_moved(hub, clip, other_clip):
    first = publish(files_of(clip))
    assert commit_of(load_base_model("me/clip")[0]) == first
    second = publish(files_of(other_clip))
    for revision, commit in [(None, second), (first, first)]:
        assert commit_of(transformers.AutoModel.from_pretrained("me/clip", revision=revision)) == commit
    assert commit_of(transformers.CLIPTextModel.from_pretrained("me/clip", revision=first)) == first
    for hub.is_cut_off in (False, True):
        model = load_base_model(f"me/clip@{first}")[0]
        assert (model.name_or_path, commit_of(model), has_weights_of(model, clip)) == ("me/clip", first, True)
        assert has_weights_of(load_base_model("me/clip")[0], other_clip)
    assert commit_of(clip.model()) is commit_of(load_base_model(clip.folder)[0]) is None


def test_an_adapter_stays_on_the_commit_that_it_was_made_on(hub, clip, other_clip, tmp_path):
    first = publish(files_of(clip))
    add("me/clip", rows()).save_pretrained(tmp_path / "adapter")
    publish(files_of(other_clip))
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == first
    assert has_weights_of(PromptClassifier.from_pretrained(tmp_path / "adapter").model, clip)


def test_with_no_network_a_cached_model_asks_once(hub, clip, tmp_path):
    load_base_model("me/clip", revision=publish(files_of(clip)))
    shutil.rmtree(tmp_path / "hub/models--me--clip/.no_exist")  # as in a cache that `hf download` filled
    hub.is_cut_off, hub.requests = True, 0
    assert has_weights_of(PromptClassifier.from_pretrained("me/clip").model, clip)
    assert len(find_tokenizer("me/clip")) == len(load_processor("me/clip").tokenizer) == len(clip.processor.tokenizer)
    assert hub.requests == 1


@pytest.mark.usefixtures("hub")
def test_bin_weights_are_not_sent_for_conversion(clip, monkeypatch):
    files, started = files_of(clip), []
    torch.save(safetensors.torch.load(files.pop("model.safetensors")), pickled := io.BytesIO())
    commit = publish(files | {"pytorch_model.bin": pickled.getvalue()})
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "auto_conversion", lambda *args, **_: started.append(args))
    assert (has_weights_of(load_base_model("me/clip")[0], clip), started) == (True, [])
    assert commit_of(transformers.AutoModel.from_pretrained("me/clip")) == commit
    assert len(started) == 1  # the user's own load is as it was


def test_ids_beyond_the_vocabulary_give_no_warning(siglip, tmp_path, caplog, monkeypatch):
    file = Path(shutil.copytree(siglip.folder, tmp_path / "model"), "config.json")
    config = json.loads(file.read_text())
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    with caplog.at_level(logging.WARNING, "transformers"):
        for load, token in [(load_base_model, 7001), (transformers.AutoConfig.from_pretrained, 7002)]:
            file.write_text(json.dumps(config | {"text_config": config["text_config"] | {"bos_token_id": token}}))
            load(str(file.parent))
    assert ("7001" in caplog.text, "7002" in caplog.text) == (False, True)


def test_pillow_resizes_even_where_transformers_prefers_torchvision(clip, monkeypatch):
    preferred = transformers.AutoProcessor.from_pretrained(clip.folder)
    preferred.image_processor = type("CLIPImageProcessor", (), {})()
    monkeypatch.setattr(transformers.AutoProcessor, "from_pretrained", lambda *_, **__: preferred)
    # Some versions export this class only where torchvision is installed.
    monkeypatch.setattr("transformers.AutoImageProcessor", AutoImageProcessor)
    found = load_base_model(clip.folder)[1].image_processor
    assert (type(found), found.crop_size["height"]) == (transformers.CLIPImageProcessorPil, 16)


def test_a_push_with_no_network_gets_one_line_and_the_adapter_is_saved(hub, parts, cli, tmp_path):
    hub.is_cut_off = True
    outcome = cli("compose", parts[0], "--output_dir", tmp_path / "out", "--push_to_hub")
    assert outcome.code == 1
    assert outcome.err.splitlines()[-1].startswith("error: Cannot reach the Hub")
    assert compose([tmp_path / "out"]).classes == ["cat", "golden_retriever"]


def test_a_checkpoint_that_lacks_weights_is_refused(siglip, tmp_path):
    transformers.SiglipForImageClassification.from_pretrained(siglip.folder).save_pretrained(tmp_path)
    siglip.processor.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks \d+ weights of a SiglipModel"):
        load_base_model(str(tmp_path))
    with pytest.raises(ValueError, match="SiglipForImageClassification has no text tower"):
        PromptClassifier(transformers.SiglipForImageClassification.from_pretrained(tmp_path), siglip.processor)


@pytest.mark.parametrize("keeps_config", [False, True])
def test_a_checkpoint_that_lacks_its_tokenizer_is_refused(base, tmp_path, keeps_config):
    base.model().save_pretrained(tmp_path)
    base.processor.image_processor.save_pretrained(tmp_path)
    if keeps_config:
        shutil.copy(Path(base.folder, "tokenizer_config.json"), tmp_path)
    with pytest.raises(OSError, match="lacks its tokenizer"):
        load_base_model(str(tmp_path))


def test_kernels_from_the_hub_are_off(clip):
    assert not load_base_model(clip.folder)[0].use_kernels
    assert not clip.adapted().train().use_kernels


@pytest.mark.parametrize(("name", "is_plain"), [("kernels-community/flash-attn2", True), ("someone/linear", False)])
def test_flash_attention_from_the_hub_is_plain_attention(clip, name, is_plain):
    model = clip.model()
    model.text_model.config._attn_implementation_internal = name
    assert backbone_of(model).has_plain_attention == is_plain


@contextmanager
def precision(operation, value):
    before, operation.fp32_precision = operation.fp32_precision, value
    try:
        yield
    finally:
        operation.fp32_precision = before


def test_rounded_products_get_cache_entries_of_their_own(clip):
    modules, gpu = backbone_of(clip.model()).vision_modules(), torch.device("cuda")
    exact = fingerprint(modules)
    with precision(torch.backends.mkldnn.matmul, "tf32"):
        assert fingerprint(modules) != exact
    by_default = reduced_precision(gpu)
    with precision(torch.backends.cudnn.conv, "ieee"):
        assert by_default != reduced_precision(gpu) == ""

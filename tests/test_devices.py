"""The GPU path against the CPU's. Without a GPU, only the CPU's own precisions are compared."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from tiny import CLASSES, classifier_of, context_of, picture, rows
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakTensorKeyDictionary

from peft_empl import PromptClassifier, compose, fit
from peft_empl.classifier.classifier import model_and_encoder

GPU = torch.accelerator.current_accelerator(check_available=True)
DEVICES = ["cpu", *([GPU.type] if GPU else [])]
IMAGES = [picture(name, 99) for name in CLASSES]


def test_the_best_device_is_picked_up(trained):
    assert PromptClassifier.from_pretrained(trained).model.device.type == DEVICES[-1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.01), ("bfloat16", 0.05)])
@pytest.mark.parametrize("options", [{}, {"prompt_only": True}, {"prompt_only": True, "samples": 2}])
def test_scores_are_those_of_float32_on_the_cpu(trained, device, dtype, tolerance, options):
    expected, found = (
        PromptClassifier.from_pretrained(trained, *place).predict_proba(IMAGES, [*CLASSES, "owl"], **options)
        for place in (("cpu", "float32"), (device, dtype))
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("learner", ["coop", "proda"])
def test_a_half_precision_step_points_the_same_way(base, device, learner):
    def gradient(device, dtype):
        model = base.adapted(dtype, learner=learner, num_prompts=2).to(device)
        inputs = {name: tensor.to(device) for name, tensor in base.inputs().items()}
        model(**inputs, labels=torch.arange(3, device=device)).loss.backward()
        return context_of(model).grad.flatten().cpu()

    assert torch.cosine_similarity(gradient("cpu", torch.float32), gradient(device, torch.float16), dim=0) > 0.999


@pytest.mark.parametrize("device", DEVICES)
def test_training_and_replay_run_on_the_device(clip, parts, device, tmp_path):
    trainer = clip.train(tmp_path, use_cpu=device == "cpu")
    assert context_of(trainer.model).device.type == device
    assert classifier_of(trainer).predict(IMAGES) == CLASSES
    assert compose(parts, method="replay", device=device).written()[1]["empl_context"].isfinite().all()


class NoFloat64(TorchDispatchMode):
    """Follows which tensors would lie on the device: the model's, and all that is computed from them.

    Moving a tensor to the CPU is the only way out, and float64 on that side is an error, as on Apple's GPUs.
    """

    def __init__(self, model):
        super().__init__()
        self.on_device = WeakTensorKeyDictionary(dict.fromkeys([*model.parameters(), *model.buffers()]))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if any(tensor in self.on_device for tensor in tree_leaves(args) if isinstance(tensor, torch.Tensor)):
            for tensor in (one for one in tree_leaves(result) if isinstance(one, torch.Tensor)):
                assert tensor.dtype != torch.float64, f"{operation} makes float64 on the device"
                self.on_device[tensor] = None
        return result


@contextmanager
def without_float64(model):
    mode, real_to = NoFloat64(model), torch.Tensor.to

    def off_device(tensor):
        copy = tensor.clone()
        mode.on_device.pop(copy, None)
        return copy

    def to(tensor, *args, **kwargs):
        if args and isinstance(args[0], str) and args[0] == "cpu":
            return real_to(off_device(tensor), *args, **kwargs)
        moved = real_to(tensor, *args, **kwargs)
        if args and (
            isinstance(args[0], torch.device) or (isinstance(args[0], torch.Tensor) and args[0] in mode.on_device)
        ):
            assert moved.dtype != torch.float64, "float64 is moved to the device"
            moved = moved if tensor in mode.on_device else moved.clone()
            mode.on_device[moved] = None
        return moved

    with mode, patch.object(torch.Tensor, "cpu", off_device), patch.object(torch.Tensor, "to", to):
        yield


def test_no_float64_reaches_the_device(base, tmp_path):
    trainer = base.trainer(tmp_path, max_steps=1, vocab_energy=0.9)
    with without_float64(trainer.model):
        with pytest.raises(AssertionError, match="float64"):
            trainer.model.get_base_model().logit_scale.double()
        trainer.train()
        trainer.save_model()
        assert classifier_of(trainer).predict(IMAGES, [*CLASSES, "owl"], samples=2) == CLASSES
        assert classifier_of(trainer).predict(picture("lamp"), allow_none=True) is None
        assert trainer.model(**base.inputs()).logits_per_image.argmax(1).tolist() == [0, 1, 2]


def test_the_batch_size_follows_the_model(clip):
    classifier = PromptClassifier.from_pretrained(clip.folder, device="cpu")
    encoder = model_and_encoder(classifier)[1]
    on_cpu = encoder.batch_size
    classifier.model.to("meta")
    assert encoder.batch_size > on_cpu


@pytest.mark.parametrize("device", DEVICES)
def test_train_takes_a_device(clip, device):
    assert fit(rows(), model=clip.folder, max_steps=1, device=device).model.device.type == device

"""The GPU path against the CPU's. Without a GPU, only the CPU's own precisions are compared."""

import pytest
import torch
from tiny import CLASSES, context_of, picture

from peft_empl import PromptClassifier, compose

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
    assert trainer.classifier.predict(IMAGES) == CLASSES
    assert compose(parts, method="replay", device=device).tensors["empl_context"].isfinite().all()

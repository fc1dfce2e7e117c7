"""A user's own loss beside ours."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from tiny import ROOT, context_of, rows

from peft_empl import EMPLTrainer, EMPLTrainingArguments
from peft_empl.losses.step import bundled_nouns

COOP = {"empl_weight": 0, "num_unseen": 0}
KINDS = [{}, {"deep_layers": 2}]


def gradient(model, loss):
    return torch.autograd.grad(loss, context_of(model), retain_graph=True)[0]


def trained_context(clip, folder, settings, hook=None, **options):
    model = clip.adapted(**settings)
    plain = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0, "max_steps": 1, "disable_tqdm": True}
    arguments = EMPLTrainingArguments(str(folder), **plain | options)
    EMPLTrainer(model, arguments, train_dataset=rows(), processing_class=clip.processor, compute_loss_func=hook).train()
    return context_of(model).detach()


@pytest.mark.parametrize("kind", KINDS)
def test_the_terms_gradients_add_up_to_the_whole(base, kind):
    model = base.adapted(**kind, empl_weight=0.5, frozen_pull=2)
    context_of(model).data += 0.3 * torch.randn(context_of(model).shape)
    output = model(**base.inputs(), labels=torch.arange(3))
    task, energy, pull = (gradient(model, output.loss_terms[name]) for name in ("task", "energy", "pull"))
    assert min(one.abs().max() for one in (task, energy, pull)) > 1e-5
    torch.testing.assert_close(gradient(model, output.loss), task - 0.5 * energy + 2 * pull, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("settings", [{}, {"context_dropout": 0.3}, {"deep_layers": 2, "classes_per_step": 8}])
def test_the_logits_keep_their_gradient_where_a_step_takes_other_texts(clip, settings):
    model, inputs, labels = clip.adapted(**settings), clip.inputs(bundled_nouns()[:40]), torch.tensor([0, 20, 39])
    plain, beside = (model(**inputs, **given).logits_per_image for given in ({}, {"labels": labels}))
    expected = gradient(model, F.cross_entropy(plain, labels))
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(gradient(model, F.cross_entropy(beside, labels)), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_the_trainer_descends_the_hooks_loss(clip, tmp_path, kind):
    def own(output, labels, num_items_in_batch):
        return 2 * F.cross_entropy(output.logits_per_image, labels, reduction="sum") / num_items_in_batch

    start = context_of(clip.adapted(**kind)).detach()
    ours, theirs = (trained_context(clip, tmp_path, kind | COOP, hook) - start for hook in (None, own))
    assert ours.abs().max() > 1e-4
    torch.testing.assert_close(theirs, 2 * ours, atol=1e-5, rtol=1e-3)


def test_label_smoothing_is_pytorchs(clip, tmp_path):
    def smoothed(output, labels, num_items_in_batch):
        return F.cross_entropy(output.logits_per_image, labels, label_smoothing=0.5)

    found = trained_context(clip, tmp_path, COOP, label_smoothing_factor=0.5)
    torch.testing.assert_close(found, trained_context(clip, tmp_path, COOP, smoothed))
    assert not torch.allclose(found, trained_context(clip, tmp_path, COOP), atol=1e-4)


@pytest.mark.parametrize(
    "hook",
    [
        lambda output, labels, num_items_in_batch: output.loss,
        lambda output, labels, num_items_in_batch: (
            F.cross_entropy(output.logits_per_image, labels, reduction="sum") / num_items_in_batch
        ),
    ],
    ids=["mean", "sum"],
)
def test_a_hook_under_accumulation_takes_the_step_of_one_batch(clip, tmp_path, hook):
    found = trained_context(clip, tmp_path, COOP, hook, per_device_train_batch_size=3, gradient_accumulation_steps=4)
    torch.testing.assert_close(found, trained_context(clip, tmp_path, COOP))


def test_the_example_runs_and_its_loss_falls(siglip, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["own_loss.py", siglip.folder])
    runpy.run_path(str(ROOT / "examples/own_loss.py"))
    first, *_, last = (float(line.split("task ")[1].split()[0]) for line in capsys.readouterr().out.splitlines())
    assert last < first

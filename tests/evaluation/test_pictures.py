import io
import runpy
from types import SimpleNamespace

import pytest
import torch
from tiny import CLASSES, ROOT, rows

from peft_empl.data.labelled import LabelledImages
from peft_empl.evaluation import plots

diagnostics = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/paper_figures.py")))


def test_the_modality_gap_by_hand():
    images, texts = torch.tensor([[2.0, 0.0], [0.0, 3.0]]), torch.tensor([[0.0, 1.0]])
    gap = diagnostics.modality_gap(images, texts, torch.tensor([0, 0]))
    assert gap["mean"].item() == pytest.approx(0.5**0.5)
    assert gap["by_image"].tolist() == pytest.approx([0.5**0.5] * 2)
    assert gap["by_class"].tolist() == [0]
    assert diagnostics.gap_plot({"tuned": gap}).axes[0].patches[0].get_height() == pytest.approx(0.5**0.5)


def test_virtual_prompts_leave_the_plain_ones_and_are_drawn(clip, tmp_path):
    trainer, data = clip.train(tmp_path), LabelledImages.of(rows(count=1))
    names = [name.token_ids for name in trainer.adapted.adapter.views["label"].names]
    plain, virtual = diagnostics.virtual_prompts(trainer.adapted, names, trainer.encode(data).features, data.labels)
    assert ((plain - virtual).norm(dim=1) > 1e-3).all()
    assert [
        text.get_text() for text in diagnostics.prompts_plot(plain, virtual, data.labels, CLASSES).axes[0].texts
    ] == CLASSES
    curves = plots.curves_plot(trainer.state.log_history)
    assert {axes.get_title(): len(axes.lines[0].get_xdata()) for axes in curves.axes}["energy"] == 3


def test_class_names_stay_text_in_a_plot():
    names = [r"$\oops$", "_a & b"]
    figure = plots.confusion_plot([[2, 1], [0, 3]], names)
    figure.savefig(io.BytesIO())
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == names

"""Pictures. Each function returns a figure for the caller to save; none needs a display."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from sklearn.manifold import TSNE
from torch import Tensor

from ..messages import printable

MAX_NAMED_CLASSES = 40
CURVES = {
    "task": "task loss",
    "energy": "energy",
    "pull": "anchor loss",
    "regularizer": "regulariser",
    "grad_norm": "gradient norm",
}


def confusion_plot(confusion: Sequence[Sequence[int]], classes: Sequence[str]) -> Figure:
    counts, side = np.array(confusion), 3.5 + 0.3 * min(len(classes), MAX_NAMED_CLASSES)
    figure = Figure((side, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= MAX_NAMED_CLASSES:
        axes.set_xticks(range(len(classes)), list(map(printable, classes)), rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(len(classes)), list(map(printable, classes)), parse_math=False)
        for row, column in zip(*counts.nonzero(), strict=True):
            color = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, size=8)
    return figure


def curves_plot(log_history: Sequence[Mapping[str, Any]]) -> Figure:
    """From a trainer's `state.log_history`."""
    logged = {key: title for key, title in CURVES.items() if any(key in entry for entry in log_history)}
    if not logged:
        raise ValueError("There is no curve to draw: no step was taken.")
    figure = Figure((3.2 * len(logged), 2.8), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(logged), squeeze=False)[0], logged.items(), strict=True):
        axes.plot(*zip(*[(entry["step"], entry[key]) for entry in log_history if key in entry], strict=True))
        axes.set(xlabel="step", title=title)
    return figure


def gap_plot(gaps: Mapping[str, Mapping[str, Tensor]]) -> Figure:
    """Compares the `modality_gap` of several named models."""
    figure = Figure((9.6, 2.8), layout="constrained")
    mean, by_image, by_class = figure.subplots(1, 3)
    for position, gap in enumerate(gaps.values()):
        mean.bar(position, float(gap["mean"]))
        by_image.violinplot(gap["by_image"].numpy(), [position], showmeans=True)
        by_class.scatter([position] * len(gap["by_class"]), gap["by_class"])
    for axes, title in {
        mean: "length of the mean gap",
        by_image: "spread by image",
        by_class: "spread by class",
    }.items():
        axes.set_xticks(range(len(gaps)), list(gaps), rotation=20, ha="right", parse_math=False)
        axes.set(title=title, xlim=(-0.6, len(gaps) - 0.4))
    return figure


def prompts_plot(plain: Tensor, virtual: Tensor, labels: Tensor, classes: Sequence[str]) -> Figure:
    """A t-SNE of the results of `virtual_prompts`."""
    embeddings = torch.cat([plain, virtual]).numpy()
    points = TSNE(perplexity=min(10, (len(embeddings) - 1) / 3), random_state=0).fit_transform(embeddings)
    figure = Figure((6, 4.5), layout="constrained")
    axes = figure.subplots()
    for label, name in enumerate(classes):
        dots = points[len(plain) :][labels.numpy() == label]
        axes.scatter(dots[:, 0], dots[:, 1], color=f"C{label}", s=18)
        axes.scatter(points[label, 0], points[label, 1], color=f"C{label}", marker="*", s=200, edgecolors="black")
        axes.annotate(name, points[label], xytext=(0, 14), textcoords="offset points", ha="center", parse_math=False)
    axes.set(title="plain prompts (stars) and virtual ones (dots)", xticks=[], yticks=[])
    axes.margins(0.2)
    return figure

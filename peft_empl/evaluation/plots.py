"""The pictures of `--plot`. None needs a display."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ..messages import printable
from ..outputs import Output

MAX_NAMED_CLASSES = 40
CURVES = {
    "task": "task loss",
    "energy": "energy",
    "pull": "anchor loss",
    "regularizer": "regulariser",
    "grad_norm": "gradient norm",
}


class PlotOutput(Output):
    def __init__(self, name: str, overwrite: bool = False) -> None:
        if not Path(name).expanduser().parent.is_dir():
            raise FileNotFoundError(f"There is no folder {str(Path(name).parent)!r} for the plot.")
        super().__init__(name if Path(name).suffix else f"{name}.png", overwrite)

    def save(self, figure: Figure) -> None:
        content = io.BytesIO()
        figure.savefig(content, format=Path(self.name).suffix[1:].lower())
        self.write(content.getvalue())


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


def curves_plot(log_history: Sequence[Mapping[str, float]]) -> Figure:
    """From a trainer's `state.log_history`."""
    logged = {key: title for key, title in CURVES.items() if any(key in entry for entry in log_history)}
    if not logged:
        raise ValueError("There is no curve to draw: no step was taken.")
    figure = Figure((3.2 * len(logged), 2.8), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(1, len(logged), squeeze=False)[0], logged.items(), strict=True):
        axes.plot(*zip(*[(entry["step"], entry[key]) for entry in log_history if key in entry], strict=True))
        axes.set(xlabel="step", title=title)
    return figure

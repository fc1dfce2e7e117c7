"""Figures with their uncertainty, and Markdown tables of them.

A cell is `mean ± margin (spread)` in percent: a 95% interval over the test images, and the seeds' standard deviation.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

DRAWS = 400

#: A value, followed by its values under `DRAWS` reweightings of the test images (Rubin's Bayesian bootstrap). An image
#: has the same weights in every figure, so the difference of two figures is paired. A float has no interval.
Figure = np.ndarray | float
#: For each set and seed, the figures of each row.
Runs = Mapping[str, Sequence[Mapping[str, Sequence[Any]]]]


@cache
def _weights(image_id: int) -> np.ndarray:
    return np.array([1, *np.random.default_rng(image_id).exponential(size=DRAWS)])


def image_weights(ids: Any) -> np.ndarray:
    """(images, 1 + DRAWS)"""
    return np.stack([_weights(one) for one in ids.tolist()])


def share(hits: Any, ids: Any) -> np.ndarray:
    weights = image_weights(ids)
    return np.asarray(hits, dtype=float) @ weights / weights.sum(0)


def value(figure: Figure) -> float:
    return float(np.ravel(figure)[0])


def mean(figures: Sequence[Any]) -> Any:
    return None if any(figure is None for figure in figures) else np.mean(figures, 0)


def harmonic_mean(first: Figure, second: Figure) -> Figure:
    return 2 * first * second / np.maximum(first + second, 1e-9)


def cell(of_seeds: Sequence[Any], sign: str = "") -> str:
    if (middle := mean(of_seeds)) is None or np.isnan(value(middle)):  # a metric that the data does not define
        return "-"
    values = [value(figure) for figure in of_seeds]
    margin = f" ± {196 * middle[1:].std():.1f}" if np.ndim(middle) else ""
    spread = f" ({100 * np.std(values, ddof=1):.1f})" if np.ptp(values) > 1e-9 else ""
    return f"{100 * value(middle):{sign}.1f}{margin}{spread}"


class Table:
    """It is printed a row at a time."""

    def __init__(self, *columns: str) -> None:
        print("| " + " | ".join(columns) + " |\n" + "| --- " * len(columns) + "|", flush=True)

    def row(self, title: str, of_seeds: Sequence[Sequence[Any]], sign: str = "") -> None:
        cells = (cell(column, sign) for column in zip(*of_seeds, strict=True))
        print("| " + " | ".join([title, *cells]) + " |", flush=True)

    def gain(self, title: str, of_seeds: Sequence[Sequence[Any]], baseline: Sequence[Sequence[Any]]) -> None:
        pairs = (zip(*runs, strict=True) for runs in zip(of_seeds, baseline, strict=True))
        self.row(title, [[None if a is None or b is None else a - b for a, b in run] for run in pairs], "+")


def over_sets(runs: Runs, row: str) -> list[list[Any]]:
    """For each seed and column, the mean over the sets."""
    of_seeds = zip(*([run[row] for run in of_set] for of_set in runs.values()), strict=True)
    return [[mean(column) for column in zip(*of_sets, strict=True)] for of_sets in of_seeds]


def print_by_set(first_column: str, columns: Sequence[str], runs: Runs) -> None:
    """The mean over the sets, and then every set."""
    rows, table = list(next(iter(runs.values()))[0]), Table(first_column, *columns)
    for row in rows:
        table.row(row, over_sets(runs, row))
    for name, of_set in runs.items() if len(runs) > 1 else ():
        for row in rows:
            table.row(f"{name}: {row}", [run[row] for run in of_set])


def print_gains(columns: Sequence[str], runs: Runs, pairs: Sequence[tuple[str, str]], title: str = "gain") -> None:
    """Of the first row of each pair over the second, on the same splits."""
    print()
    table = Table(title, *columns)
    for row, baseline in pairs:
        table.gain(f"{row}, over {baseline}", over_sets(runs, row), over_sets(runs, baseline))


def print_with_gains(
    first_column: str, columns: Sequence[str], rows: Mapping[str, Sequence[Any]], pairs: Iterable[tuple[str, str]]
) -> None:
    """Each row's figures by seed, and then the gain within each of the pairs that has both its rows."""
    table = Table(first_column, *columns)
    for name, of_seeds in rows.items():
        table.row(name, of_seeds)
    for row, baseline in pairs:
        if row in rows and baseline in rows:
            table.gain(f"{row}, over {baseline}", rows[row], rows[baseline])


def print_composites(
    columns: Sequence[str], zero_shot: Sequence[Any], runs: Mapping[str, Sequence[Mapping[str, Any]]]
) -> None:
    """`runs` has each method's figures, by seed and by adapter. The gains are those that Prompt Algebra claims."""
    rows, pairs = {"zero-shot": [zero_shot] * max(map(len, runs.values()))}, []
    for method, of_seeds in runs.items():
        rows |= {f"{method}: {name}": [run[name] for run in of_seeds] for name in of_seeds[0]}
        composite = f"{method}: linear composite"
        pairs += [(composite, row) for row in rows if row.startswith(f"{method}: part")]
        pairs += [(f"{method}: joint training", "zero-shot"), (f"{method}, regularised: linear composite", composite)]
    print_with_gains("recipe and adapter", columns, rows, pairs)

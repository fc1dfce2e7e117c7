"""Few-shot: all the classes, a few images of each, beside a linear probe on the same features.

The suite's mean comes first, and then each set.
"""

from dataclasses import replace

import numpy as np
import torch
from matplotlib.figure import Figure
from runner import DEFAULTS, Runner, Table, flags, suite_mean
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize

from peft_empl.evaluation.metrics import Classification

ZERO_SHOT, PROBE, NO_STEPS, DEFAULT = "zero-shot", "logistic regression", "`--max_steps 0`", "the default"

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS], suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
parser.add_argument("--plot", help="draw accuracy over shots to this file")
args = parser.parse_args()
runner = Runner(args)


def pooled(rows):
    data = runner.encode(rows)
    return replace(data, features=data.features[:, : runner.encoder.backbone.feature_size])


def probe_accuracy(rows, test):
    """C is chosen by cross-validation from four shots upward."""
    probe = LogisticRegression(C=100, max_iter=1000)
    if rows.counts.min() >= 4:
        probe = GridSearchCV(probe, {"C": np.logspace(0, 4, 5)}, cv=4)
    probe.fit(normalize(pooled(rows).features), rows.labels)
    return probe.score(normalize(pooled(test).features), test.labels)


def error_by_chance(adapter, test):
    """What a perfectly calibrated head would show on so few images: the labels are drawn from its own scores."""
    probabilities = runner.logits(adapter, test).softmax(1)
    draws = probabilities.multinomial(3, replacement=True, generator=torch.Generator().manual_seed(0)).T
    return np.mean(
        [Classification().compute(predictions=probabilities, references=one)["calibration_error"] for one in draws]
    )


def scores(rows, test, seed):
    found = {ZERO_SHOT: runner.accuracy(None, test), PROBE: probe_accuracy(rows, test)}
    heads = {NO_STEPS: runner.with_statistics(None, rows)}
    for method in args.methods if args.max_steps != 0 else []:
        prompt = runner.train_method(method, rows, seed)
        found[f"{method}, prompt alone"] = runner.accuracy(prompt, test)
        if method == DEFAULTS:
            heads[DEFAULT] = runner.with_statistics(prompt, rows)
    found["`--max_steps 0`, pooled feature alone"] = runner.accuracy(runner.with_statistics(None, pooled(rows)), test)
    found |= {name: runner.accuracy(adapter, test) for name, adapter in heads.items()}
    found |= {f"calibration error: {name}": runner.calibration_error(one, test) for name, one in heads.items()}
    return found | {"calibration error by chance alone": error_by_chance(heads[NO_STEPS], test)}


runs = {
    name: [[scores(train.sample(shots, seed), test, seed) for shots in args.shots] for seed in args.seeds]
    for name, (train, test) in runner.suite().items()
}


def by_seed(name, row):
    return [[found[row] for found in of_seed] for of_seed in runs[name]]


means = {row: suite_mean([by_seed(name, row) for name in runs]) for row in runs[args.sets[0]][0][0]}
table = Table("images a class", *map(str, args.shots))
for row, of_seeds in means.items():
    table.row(row, of_seeds)
shown = [row for row in (ZERO_SHOT, PROBE, NO_STEPS, DEFAULT) if row in means]
print()
table = Table("set", *map(str, args.shots))
for name in runs:
    for row in shown:
        table.row(f"{name}: {row}", by_seed(name, row))

if args.plot:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for row in (row for row in means if row in shown or row.endswith("prompt alone")):
        axes.plot(args.shots, 100 * np.mean(means[row], 0), marker="o", label=row.strip("`"))
    axes.set_xscale("log", base=2)
    axes.set_xticks(args.shots, map(str, args.shots))
    axes.set(xlabel="images a class", ylabel="test accuracy (%)")
    figure.legend(loc="outside right upper")
    figure.savefig(args.plot)

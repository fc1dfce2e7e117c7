"""Few-shot: all the classes, a few images of each, beside a linear probe on the same features."""

from collections import defaultdict
from statistics import mean

import numpy as np
from experiment import DEFAULTS, Experiment, Table, flags, load
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import normalize

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS])
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
parser.add_argument("--plot", help="draw accuracy over shots to this file")
args = parser.parse_args()
experiment, train, test = Experiment(args), load(args.dataset, "train"), load(args.dataset, "test")


def probe_accuracy(rows):
    """C is chosen by cross-validation from four shots upward."""
    probe = LogisticRegression(C=100, max_iter=1000)
    if rows.counts.min() >= 4:
        probe = GridSearchCV(probe, {"C": np.logspace(0, 4, 5)}, cv=4)
    probe.fit(normalize(experiment.encode(rows).features), rows.labels)
    return probe.score(normalize(experiment.encode(test).features), test.labels)


def scores(shots, seed):
    rows = train.sample(shots, seed)
    found = {"zero-shot": experiment.accuracy(None, test), "linear probe": probe_accuracy(rows)}
    for method in args.methods:
        adapter = experiment.train_method(method, rows, seed)
        found[f"prompt alone ({method})"] = experiment.accuracy(adapter, test)
    ours = experiment.with_statistics(adapter, rows)
    return found | {
        "with statistics": experiment.accuracy(ours, test),
        "its ECE": experiment.calibration_error(ours, test),
    }


table, curves = None, defaultdict(list)
for shots in args.shots:
    runs = [scores(shots, seed) for seed in args.seeds]
    table = table or Table("shots", *runs[0])
    table.row(str(shots), [list(run.values()) for run in runs])
    for name in list(runs[0])[:-1]:
        curves[name].append(100 * mean(run[name] for run in runs))

if args.plot:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        axes.plot(args.shots, curve, marker="o", label=name)
    axes.set_xscale("log", base=2)
    axes.set_xticks(args.shots, map(str, args.shots))
    axes.set(xlabel="images a class", ylabel="test accuracy (%)")
    figure.legend(loc="outside right upper")
    figure.savefig(args.plot)

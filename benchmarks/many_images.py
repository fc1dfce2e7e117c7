"""Many images a class, beside scikit-learn on the very features that the head reads. No gradient step is taken.

Each of scikit-learn's classifiers chooses its constant by cross-validation on the training images.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from runner import Runner, flags, load
from sklearn.linear_model import LogisticRegression, RidgeClassifierCV
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC
from tables import Table

from peft_empl import compose
from peft_empl.evaluation.estimate import left_out_scores

parser = flags(__doc__, seeds=(0, 1, 2))
parser.add_argument("--shots", type=int, nargs="+", default=[64, 200])
args = parser.parse_args()
runner, train, test = Runner(args), load(args.dataset, "train"), load(args.dataset, "test")


def scaled(rows):
    return runner.encoder.layers.scaled(runner.encode(rows).features, runner.encoder.backbone.feature_size)


def of_scikit_learn(rows):
    x, queries = scaled(rows), scaled(test)
    width = 1 / (x.shape[1] * x.var())  # its default
    kernels = [(-width * torch.cdist(one, x).square()).exp() for one in (x, queries)]
    classifiers = {
        "logistic regression": (
            GridSearchCV(LogisticRegression(max_iter=300), {"C": [10, 100, 1000]}, cv=3),
            x,
            queries,
        ),
        "ridge": (RidgeClassifierCV(np.logspace(-3, 1, 9)), x, queries),
        "RBF SVM": (GridSearchCV(SVC(kernel="precomputed"), {"C": [1, 10, 100]}, cv=3), *kernels),
    }
    return {
        name: runner.share(one.fit(known, rows.labels).predict(asked) == test.labels.numpy(), test)
        for name, (one, known, asked) in classifiers.items()
    }


def scores(rows, seed):
    adapter, half = (
        runner.with_statistics(None, rows),
        torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed)) % 2 == 0,
    )
    left_out = left_out_scores(runner.model(adapter), "label", runner.encode(rows))
    composite = compose([runner.with_statistics(None, rows.select(mask)) for mask in (half, ~half)])
    with tempfile.TemporaryDirectory() as folder:
        adapter.save_pretrained(folder)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
    return of_scikit_learn(rows) | {
        "peft-empl": runner.accuracy(adapter, test),
        "its estimate": (left_out.logits.argmax(1) == left_out.data.labels).double().mean().item(),
        "two halves of the images, composed": runner.accuracy(composite, test),
        "its size in MB": size / 1e6 / 100,  # the table multiplies by 100
    }


# With all the images, every seed would draw the same.
runs = [
    [scores(train.sample(shots, seed), seed) for seed in args.seeds[: 1 if shots >= train.counts.max() else None]]
    for shots in args.shots
]
table = Table("images a class", *map(str, args.shots))
for name in runs[0][0]:
    table.row(name, [[of_size[seed % len(of_size)][name] for of_size in runs] for seed in range(len(args.seeds))])

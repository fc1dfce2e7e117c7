"""Compare the constants of the class statistics, on the training rows that the shots leave over.

    PYTHONPATH=examples python benchmarks/tune_statistics.py DATA

Accuracy depends on the ratio of β to α alone; calibration tells the two apart.
"""

from unittest.mock import patch

import torch
from experiment import DEFAULTS, Experiment, Table, flags, halves, load

from peft_empl import compose
from peft_empl.algebra import discriminant
from peft_empl.algebra.statistics import measure, truncate
from peft_empl.evaluation.metrics import Classification
from peft_empl.objectives.learners import unit

FACTORS = {"0 β": (0, 1), "β / 2": (0.5, 1), "default": (1, 1), "2 β": (2, 1), "α / 2": (1, 0.5), "2 α": (1, 2)}

parser = flags(__doc__, seeds=(0, 1, 2))
parser.add_argument("--label_column")
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
parser.add_argument("--ridges", type=float, nargs="+", default=[0.01, discriminant.RIDGE, 0.15])
parser.add_argument("--composite", action="store_true", help="take the mean of the two halves' prompts")
args = parser.parse_args()
experiment, rows = Experiment(args), load(args.dataset, "train", args.label_column)


def scores(shots, ridge, seed):
    given = rows.sample(shots, seed)
    rest = rows.select(~torch.isin(experiment.encode(rows).ids, experiment.encode(given).ids))
    pieces = map(given.keep, halves(rows.classes)) if args.composite else [given]
    prompt = experiment.logits(compose([experiment.train_method(DEFAULTS, one, seed) for one in pieces]), rest)
    statistics = truncate(measure(experiment.encode(given).features, given.labels, len(rows.classes)))
    with patch.object(discriminant, "RIDGE", ridge):
        weight, bias, alpha = discriminant.fit_discriminant(statistics)

    for of_beta, of_alpha in FACTORS.values():
        changed = discriminant.Discriminant(of_beta * weight, of_beta * bias, of_alpha * alpha)
        logits = discriminant.share_out(
            prompt, torch.arange(len(bias)), changed, unit(experiment.encode(rest).features)
        )
        figures = Classification().compute(predictions=logits.softmax(1), references=rest.labels)
        yield figures["accuracy"], figures["calibration_error"]


table = Table("shots, ridge, weights", "accuracy", "ECE")
for shots in args.shots:
    for ridge in args.ridges:
        for name, *runs in zip(FACTORS, *(scores(shots, ridge, seed) for seed in args.seeds), strict=True):
            table.row(f"{shots}, {ridge}, {name}", runs)

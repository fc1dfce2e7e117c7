"""Compare weights and ridges of the class statistics, on the training rows that the shots leave over.

PYTHONPATH=examples python benchmarks/tune_statistics.py DATA
"""

from unittest.mock import patch

import torch
from experiment import DEFAULTS, Experiment, Table, flags, load

from peft_empl.algebra import discriminant

FACTORS = (0, 0.5, 1, 2, 4)

parser = flags(__doc__, seeds=(0, 1, 2))
parser.add_argument("--label_column")
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
parser.add_argument("--ridges", type=float, nargs="+", default=[0.01, discriminant.RIDGE, 0.15])
args = parser.parse_args()
experiment, rows = Experiment(args), load(args.dataset, "train", args.label_column)


def accuracies(shots, ridge, seed):
    given = rows.sample(shots, seed)
    rest = rows.select(~torch.isin(experiment.encode(rows).ids, experiment.encode(given).ids))
    adapter = experiment.with_statistics(experiment.train_method(DEFAULTS, given, seed), given)
    with patch.object(discriminant, "RIDGE", ridge):
        prompt, both = experiment.logits(adapter, rest, prompt_only=True), experiment.logits(adapter, rest)
    return [(prompt.lerp(both, factor).argmax(1) == rest.labels).float().mean().item() for factor in FACTORS]


table = Table("shots, ridge", *(f"{factor} β" for factor in FACTORS))
for shots in args.shots:
    for ridge in args.ridges:
        table.row(f"{shots}, {ridge}", [accuracies(shots, ridge, seed) for seed in args.seeds])

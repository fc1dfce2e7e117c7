"""Compare a head's weights with changed ones, on the training rows that the shots leave over. No test split is read.

    python benchmarks/tune_head.py DATA --changes '{"tuned_share": 1}' '{"centring": 0}'

Each change is a JSON object of `ClassWeights` fields. It is made after the weights were fitted.
"""

import json
from dataclasses import replace

import torch
from runner import Runner, flags
from tables import print_by_set

parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4])
parser.add_argument("--changes", nargs="+", default=[])
args = parser.parse_args()
runner = Runner(args)


def scores(train, seed):
    found = {f"`{text}`": [] for text in ("{}", *args.changes)}
    for shots in args.shots:
        rows = train.sample(shots, seed)
        adapter = runner.train_default(rows, seed)
        rest = runner.encode(train).select(~torch.isin(train.positions, rows.positions))
        for text, row in found.items():
            weights = replace(adapter.recipes["label"], **json.loads(text.strip("`")))
            row.append(runner.accuracy(replace(adapter, recipes={"label": weights}), rest))
    return found


runs = {name: [scores(train, seed) for seed in args.seeds] for name, (train, _) in runner.suite().items()}
print_by_set("images a class", list(map(str, args.shots)), runs)

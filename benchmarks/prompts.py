"""Few-shot by the prompt alone, with changes to its recipe compared in pairs on the same splits.

python benchmarks/prompts.py DATA --tuning --changes '{"frozen_pull": 2}' '{"max_steps": 80}'
"""

import json

from runner import DEFAULTS, Runner, flags
from tables import print_by_set, print_gains

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS], suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[1, 4, 16])
parser.add_argument("--changes", nargs="+", default=[], help="JSON objects, each a change to the last method")
args = parser.parse_args()
runner, columns = Runner(args), list(map(str, args.shots))
recipes = {method: (method, {}) for method in args.methods}
recipes |= {f"`{text}`": (args.methods[-1], json.loads(text)) for text in args.changes}


def scores(train, test, seed):
    samples = [train.sample(shots, seed) for shots in args.shots]
    return {
        name: [runner.accuracy(runner.train_method(method, rows, seed, **changes), test) for rows in samples]
        for name, (method, changes) in recipes.items()
    }


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("images a class", columns, runs)
if args.changes:
    print_gains(columns, runs, [(f"`{text}`", args.methods[-1]) for text in args.changes])

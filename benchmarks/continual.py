"""Continual learning: the classes arrive in steps. Each step trains an adapter, and all so far are composed.

After each step the classes so far are tested; "average" is over the steps.
"""

from runner import DEFAULTS, Runner, flags, load
from tables import mean, print_with_gains

from peft_empl import compose

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS, f"{DEFAULTS}, regularised"])
parser.add_argument("--tasks", type=int, default=10)
args = parser.parse_args()
runner, train, test = Runner(args), load(args.dataset, "train"), load(args.dataset, "test")
ends = [len(train.classes) * task // args.tasks for task in range(1, args.tasks + 1)]
tasks = [train.keep(train.classes[start:end]) for start, end in zip([0, *ends], ends, strict=False)]


def adapters(method, seed):
    """For each row of the table, the adapter in use after each step."""
    parts = [runner.train_method(method, rows, seed) for rows in tasks]
    joint, steps = runner.train_method(method, train, seed), range(1, args.tasks + 1)
    found = {"latest part alone": parts, "linear composite": [compose(parts[:n], method="linear") for n in steps]}
    found["joint training"] = [joint] * args.tasks
    if method == DEFAULTS:
        parts = list(map(runner.with_statistics, parts, tasks))
        found["composite with statistics"] = [compose(parts[:n]) for n in steps]
        found["joint training with statistics"] = [runner.with_statistics(joint, train)] * args.tasks
    return found


def scores(history):
    accuracies = [
        runner.accuracy(adapter, test.keep(train.classes[:end])) for adapter, end in zip(history, ends, strict=True)
    ]
    return mean(accuracies), accuracies[-1]


rows = {"zero-shot": [scores([None] * args.tasks)] * len(args.seeds)}
for method in args.methods:
    runs = [adapters(method, seed) for seed in args.seeds]
    rows |= {f"{method}: {name}": [scores(run[name]) for run in runs] for name in runs[0]}
print_with_gains("recipe and adapter", ["average", "last"], rows, [(name, "zero-shot") for name in list(rows)[1:]])

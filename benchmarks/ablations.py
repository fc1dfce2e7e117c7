"""Prompt Algebra's ablations on the two halves of a set. Accuracy chooses among all the classes.

Each change after the first is given as its gain over that.
"""

from matplotlib.figure import Figure
from runner import Runner, flags, halves, load
from tables import Table, value

from peft_empl import compose

CHANGES = {
    "the paper's recipe": {},
    "no regulariser": {"regularizer": None},
    "no projector": {"vocab_energy": None},
    "neither": {"vocab_energy": None, "regularizer": None},
    "spectral energy 0.5": {"vocab_energy": 0.5},
    "spectral energy 0.99": {"vocab_energy": 0.99},
    "2 tokens": {"num_virtual_tokens": 2},
    "4 tokens": {"num_virtual_tokens": 4},
    "regulariser's weight 0.01": {"regularizer_weight": 0.01},
    "regulariser's weight 1": {"regularizer_weight": 1.0},
}

parser = flags(__doc__)
parser.add_argument("--plot", help="draw accuracy along the weight between the two adapters to this file")
parser.add_argument("--tuning", action="store_true", help="test on a third of the training rows, never the test split")
parser.add_argument("--only", nargs="+", default=list(CHANGES), choices=list(CHANGES), help="the changes to try")
parser.add_argument("--learning_rate", type=float, help="a higher one makes up for a lower `--max_steps`")
args = parser.parse_args()
runner, train = Runner(args), load(args.dataset, "train")
train, test = train.hold_out(1 / 3, seed=0) if args.tuning else (train, load(args.dataset, "test"))


def parts(seed, **settings):
    settings |= {"learning_rate": args.learning_rate} if args.learning_rate else {}
    rows = [train.sample(16, seed).keep(classes) for classes in halves(train.classes)]
    return [runner.train_method("algebra, regularised", half, seed, **settings) for half in rows]


table, baseline = Table("change", "first part", "second part", "linear composite"), None
table.row("zero-shot", [[runner.accuracy(None, test)] * 3])
for name in args.only:
    runs = [[*pair, compose(pair, method="linear")] for pair in (parts(seed, **CHANGES[name]) for seed in args.seeds)]
    figures = [[runner.accuracy(adapter, test) for adapter in run] for run in runs]
    if baseline is None:
        table.row(name, baseline := figures)
    else:
        table.gain(name, figures, baseline)

if args.plot:
    weights, pair = [step / 10 for step in range(11)], parts(args.seeds[0])
    composites = [compose(pair, [1 - weight, weight], "linear") for weight in weights]
    figure = Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, classes in zip(["first half", "second half", "all"], [*halves(test.classes), test.classes], strict=True):
        accuracies = [100 * value(runner.accuracy(composite, test.keep(classes))) for composite in composites]
        axes.plot(weights, accuracies, marker="o", label=name)
    axes.set(xlabel="weight of the second half's adapter", ylabel="test accuracy (%)")
    axes.legend()
    figure.savefig(args.plot)

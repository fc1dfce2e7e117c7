"""Composites beside joint training: the classes are drawn into parts, each is trained apart, and all are composed."""

from runner import Runner, drawn_classes, flags
from tables import print_by_set, print_gains

from peft_empl import compose

parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
parser.add_argument("--parts", type=int, default=2)
args = parser.parse_args()
runner = Runner(args)


def scores(train, test, seed):
    samples, pieces = (
        [train.sample(shots, seed) for shots in args.shots],
        drawn_classes(train.classes, seed, args.parts),
    )
    composites = [compose([runner.train_default(rows.keep(piece), seed) for piece in pieces]) for rows in samples]
    return {
        "joint training": [runner.accuracy(runner.train_default(rows, seed), test) for rows in samples],
        "composite": [runner.accuracy(composite, test) for composite in composites],
    }


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("images a class", list(map(str, args.shots)), runs)
print_gains(list(map(str, args.shots)), runs, [("composite", "joint training")])

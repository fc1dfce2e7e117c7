"""Prompts trained apart on pieces of the classes, and combined: accuracy among all the classes, by the prompt alone.

With `--tuning`, `--changes '{"regularizer": "class_agnostic"}' ...` compares settings in pairs.
"""

import json

from runner import DEFAULTS, Runner, drawn_classes, flags
from tables import print_by_set, print_gains, value

from peft_empl import compose

parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
parser.add_argument("--parts", type=int, nargs="+", default=[2, 5])
parser.add_argument("--changes", nargs="+", default=[], help="JSON objects, each a change to the default recipe")
parser.add_argument("--replay", action="store_true", help="add replay and joint training, for the first of `--parts`")
args = parser.parse_args()
runner, columns = Runner(args), [f"{count} parts" for count in args.parts]


def scores(train, test, seed):
    rows = train.sample(16, seed)
    pieces = [[rows.keep(piece) for piece in drawn_classes(train.classes, seed, count)] for count in args.parts]

    def trained(**changes):
        return [[runner.train_method(DEFAULTS, piece, seed, **changes) for piece in some] for some in pieces]

    def summed(every):
        return [runner.accuracy(compose(parts, method="linear"), test) for parts in every]

    prompts = trained()
    found = {
        "the best part": [max((runner.accuracy(part, test) for part in parts), key=value) for parts in prompts],
        "the linear composite": summed(prompts),
        **{f"`{text}`": summed(trained(**json.loads(text))) for text in args.changes},
    }
    if args.replay:
        parts, others = list(map(runner.with_statistics, prompts[0], pieces[0])), [None] * (len(pieces) - 1)
        replayed = compose(parts, method="replay", seed=seed, dtype=args.dtype, device=args.device)
        found["replay"] = [runner.accuracy(replayed, test), *others]
        found["joint training"] = [runner.accuracy(runner.train_method(DEFAULTS, rows, seed), test), *others]
    return found


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("prompt", columns, runs)
pairs = [("the linear composite", "the best part"), *((f"`{text}`", "the linear composite") for text in args.changes)]
print_gains(columns, runs, pairs + [("replay", "joint training")] * args.replay)

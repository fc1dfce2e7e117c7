"""Union of tasks: an adapter for each group of classes, composed, beside joint training.

A group's accuracy chooses among its own classes, and "all" among every class.
"""

from runner import DEFAULTS, Runner, flags, halves, load
from tables import print_composites

from peft_empl import compose

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS, f"{DEFAULTS}, regularised"])
parser.add_argument("--by", help="a column that groups the classes (default: the two halves)")
parser.add_argument("--replay", action="store_true", help="add the compositions that replay the statistics")
args = parser.parse_args()
runner, train, test = Runner(args), load(args.dataset, "train"), load(args.dataset, "test")

groups = dict(zip(["first half", "second half"], halves(train.classes), strict=True))
if args.by:
    column = load(args.dataset, "train", args.by)
    members = (train.select(column.labels == index) for index in range(len(column.classes)))
    groups = {name: rows.without_empty_classes().classes for name, rows in zip(column.classes, members, strict=True)}


def adapters(method, seed):
    joint_rows = train.sample(16, seed)
    rows = [joint_rows.keep(classes) for classes in groups.values()]
    parts, joint = (
        [runner.train_method(method, one, seed) for one in rows],
        runner.train_method(method, joint_rows, seed),
    )
    found = {f"part: {name}": part for name, part in zip(groups, parts, strict=True)}
    found |= {"linear composite": compose(parts, method="linear"), "joint training": joint}
    if method == DEFAULTS:
        parts = list(map(runner.with_statistics, parts, rows))
        found["composite with statistics"] = compose(parts)
        found["joint training with statistics"] = runner.with_statistics(joint, joint_rows)
    if method == DEFAULTS and args.replay:
        options = {"seed": seed, "dtype": args.dtype, "device": args.device}
        found["linear composite, automatic weights"] = compose(parts, "auto", "linear", **options)
        found["replayed prompt"] = compose(parts, method="replay", **options)
    return found


def scores(adapter):
    logits = runner.logits(adapter, test)
    masks = [test.labels.new_tensor([name in classes for name in test.classes]).bool() for classes in groups.values()]
    return [
        runner.share(logits.masked_fill(~mask, -1e9).argmax(1) == test.labels, test, mask[test.labels])
        for mask in (*masks, masks[0] | True)
    ]


def figures(method, seed):
    return {name: scores(adapter) for name, adapter in adapters(method, seed).items()}


runs = {method: [figures(method, seed) for seed in args.seeds] for method in args.methods}
print_composites([*groups, "all"], scores(None), runs)

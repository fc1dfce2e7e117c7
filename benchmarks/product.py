"""Product of tasks: an adapter for attributes and one for objects, composed, beside joint training on the pairs.

The data needs the columns `attribute` and `object`, as UT-Zappos and MIT-States have.
"""

from dataclasses import replace

import torch
from pair_metrics import pair_metrics
from runner import DEFAULTS, Runner, flags, load
from tables import Table

from peft_empl import compose

VIEWS = ("attribute", "object")

parser = flags(__doc__, seeds=(0, 1, 2), methods=["algebra", "algebra, regularised", DEFAULTS])
parser.add_argument("--pair_template", default="{attribute} {object}")
args = parser.parse_args()
runner = Runner(args)
train, test = ({view: load(args.dataset, split, view) for view in VIEWS} for split in ("train", "test"))


def as_pairs(views):
    columns = ([views[view].classes[label] for label in views[view].labels] for view in VIEWS)
    names = [args.pair_template.format(attribute=first, object=second) for first, second in zip(*columns, strict=True)]
    classes = sorted(set(names))
    return replace(views["object"], classes=classes, labels=torch.tensor([classes.index(name) for name in names]))


seen_pairs, test_pairs = as_pairs(train), as_pairs(test)
candidates = test_pairs.keep(sorted({*seen_pairs.classes, *test_pairs.classes}), allow_new=True)


def adapters(method, seed):
    parts = {}
    for view, other in zip(VIEWS, reversed(VIEWS), strict=True):
        settings = {"view": view, "pair_template": args.pair_template}
        if method == "algebra, regularised":
            settings |= {"regularizer": "multi_view", "regularizer_words": train[other].classes}
        parts[f"part: {view}"] = runner.train_method(method, train[view], seed, **settings)
    found = {**parts, "linear composite": compose(list(parts.values()), method="linear")}
    if method != "algebra, regularised":  # the pairs have no other view to regularise with
        found["joint training"] = runner.train_method(method, seen_pairs, seed)
    if method == DEFAULTS:
        found["a prompt for each view"] = compose(list(parts.values()))
        found["the same with statistics"] = compose(list(map(runner.with_statistics, parts.values(), train.values())))
    return found


def scores(adapter):
    seen = [name in seen_pairs.classes for name in candidates.classes]
    pairs = pair_metrics(runner.logits(adapter, candidates), candidates.labels, seen)
    return [*(runner.accuracy(adapter, test[view]) for view in VIEWS), *pairs.values()]


table = Table("recipe and adapter", *VIEWS, "best seen", "best unseen", "best HM", "AUC")
table.row("zero-shot", [scores(None)])
for method in args.methods:
    runs = [adapters(method, seed) for seed in runner.seeds_of(method)]
    for name in runs[0]:
        table.row(f"{method}: {name}", [scores(run[name]) for run in runs])

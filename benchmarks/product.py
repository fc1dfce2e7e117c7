"""Product of tasks: an adapter for attributes and one for objects, composed, beside joint training on the pairs.

The data needs the columns `attribute` and `object`, as UT-Zappos and MIT-States have.
"""

from dataclasses import replace

import torch
from pair_metrics import pair_metrics
from runner import DEFAULTS, Runner, flags, load
from tables import print_composites

from peft_empl import compose

VIEWS = ("attribute", "object")

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS, f"{DEFAULTS}, regularised"])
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
        if method.endswith("regularised"):
            settings |= {"regularizer": "multi_view", "regularizer_words": train[other].classes}
        parts[f"part: {view}"] = runner.train_method(method, train[view], seed, **settings)
    found = {**parts, "linear composite": compose(list(parts.values()), method="linear")}
    if not method.endswith("regularised"):  # the pairs have no other view to regularise with
        found["joint training"] = runner.train_method(method, seen_pairs, seed)
    if method == DEFAULTS:
        found["a prompt for each view"] = compose(list(parts.values()))
        found["the same with statistics"] = compose(list(map(runner.with_statistics, parts.values(), train.values())))
    return found


def scores(adapter):
    seen = [name in seen_pairs.classes for name in candidates.classes]
    logits = runner.logits(adapter, candidates)
    both = runner.share(logits.argmax(1) == candidates.labels, candidates)
    of_pairs = pair_metrics(logits, candidates.labels, seen).values()
    return [*(runner.accuracy(adapter, test[view]) for view in VIEWS), both, *of_pairs]


def figures(method, seed):
    return {name: scores(adapter) for name, adapter in adapters(method, seed).items()}


runs = {method: [figures(method, seed) for seed in args.seeds] for method in args.methods}
print_composites([*VIEWS, "both", "best seen", "best unseen", "best HM", "AUC"], scores(None), runs)

"""Trained classes beside names without images, and "none of these". Each seed draws its own classes to train.

"Base" and "new" choose among their own classes, and "all" among every class. Accuracy is the mean by class.
"""

import torch
from runner import Runner, drawn_classes, flags
from tables import print_by_set

from peft_empl import compose
from peft_empl.adapter.model import Scoring
from peft_empl.classifier.answers import Answerer

parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[4, 16])
parser.add_argument("--no_composite", action="store_true", help="leave out the rows that train two thirds")
args = parser.parse_args()
runner = Runner(args)


def trained(rows, classes, shots, seed):
    rows = rows.sample(shots, seed).keep(classes)
    return runner.train_default(rows, seed)


def none_of_these(adapter, test, base):
    """The shares of the other classes' images and of the trained ones' that get that answer."""
    answerer = Answerer(runner.model(adapter), base, Scoring(), allow_none=True, top_k=1)
    answers = answerer(runner.encode(test).features)
    none = torch.tensor([answer["label"] is None for answer in answers])
    is_base = torch.tensor([name in base for name in test.classes])[test.labels]
    return [runner.share(none, test, ~is_base), runner.share(none, test, is_base)]


def scores(train, test, seed):
    (half, _), (first, second, named) = drawn_classes(train.classes, seed), drawn_classes(train.classes, seed, 3)
    named_rows, none_rows = {"half trained: zero-shot": runner.base_new_all(None, test, half)}, {}
    for shots in args.shots:
        adapter = trained(train, half, shots, seed)
        named_rows[f"half trained: {shots} shots"] = runner.base_new_all(adapter, test, half)
        none_rows[f"half trained: {shots} shots"] = none_of_these(adapter, test, half)
    if args.no_composite:
        return named_rows, none_rows
    named_rows["two thirds: zero-shot"] = runner.base_new_all(None, test, first + second)
    for shots in args.shots:
        joint = trained(train, first + second, shots, seed)
        composite = compose([trained(train, piece, shots, seed) for piece in (first, second)])
        for title, adapter in {"jointly": joint, "composite": runner.with_names(composite, named)}.items():
            named_rows[f"two thirds: {title}, {shots} shots"] = runner.base_new_all(adapter, test, first + second)
        none_rows[f"two thirds: composite, {shots} shots"] = none_of_these(composite, test, first + second)
    return named_rows, none_rows


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("adapter", ["base", "new", "all"], {name: [run[0] for run in one] for name, one in runs.items()})
print()
print_by_set("none of these", ["caught", "false alarms"], {name: [run[1] for run in one] for name, one in runs.items()})

"""Compare settings on training rows only. No test split is read.

    python benchmarks/tune.py DATA --settings '{}' '{"empl_weight": 0.1}'

Each setting is a JSON object of `EMPLConfig` fields and training arguments. With `--task fit`, all classes are trained
on 16 shots and scored on the other training rows. With `--task folds`, the first half of the classes is divided again,
in turn, into trained and held-out classes; the second half, which base-to-new reports on, is never seen.
The setting `"nearest": N` draws unseen names from the N bundled nouns that are closest to the classes.
"""

import json
from dataclasses import fields
from functools import cache

import torch
from runner import Runner, Table, flags, harmonic_mean, load

from peft_empl import EMPLConfig
from peft_empl.backbones.loading import tokenize
from peft_empl.methods.unseen import bundled_nouns
from peft_empl.state.names import read_as_words

parser = flags(__doc__)
parser.add_argument("--task", choices=["fit", "folds"], default="folds")
parser.add_argument("--label_column")
parser.add_argument("--shots", type=int, default=16)
parser.add_argument("--trained", type=int, default=3, help="classes trained in a fold")
parser.add_argument("--folds", type=int, default=5)
parser.add_argument("--settings", nargs="+", default=["null", "{}"], help="null is zero-shot")
args = parser.parse_args()
runner, rows = Runner(args), load(args.dataset, "train", args.label_column)


@cache
def text_features(*names):
    texts = tokenize(runner.processor.tokenizer, [f"a photo of a {read_as_words(name)}" for name in names], True)
    return runner.classifier(None).adapter.frozen_features(texts, ())


def nearest_nouns(classes, count):
    closeness = (text_features(*bundled_nouns()) @ text_features(*classes).T).mean(1)
    return [bundled_nouns()[index] for index in closeness.topk(count).indices]


def fit(data, settings, seed):
    """The adapter, and its accuracy on the rows that it was not given."""
    shots = data.sample(args.shots, seed)
    adapter = None
    if settings is not None:
        if count := settings.pop("nearest", None):
            settings["unseen_words"] = nearest_nouns(data.classes, count)
        of_config = {field.name: settings[field.name] for field in fields(EMPLConfig) if field.name in settings}
        of_trainer = {name: value for name, value in settings.items() if name not in of_config}
        adapter = runner.train(shots, EMPLConfig(**of_config), seed, **of_trainer)
    rest = data.select(~torch.isin(runner.encode(data).ids, runner.encode(shots).ids))
    return adapter, runner.accuracy(adapter, rest)


def fold(settings, number):
    half = rows.classes[: len(rows.classes) // 2]
    start = number * args.trained % len(half)
    order = half[start:] + half[:start]
    adapter, trained = fit(rows.keep(order[: args.trained]), settings, number)
    held_out = runner.accuracy(adapter, rows.keep(order[args.trained :]))
    return trained, held_out, harmonic_mean(trained, held_out), runner.accuracy(adapter, rows.keep(half))


table = Table("settings", *(["accuracy"] if args.task == "fit" else ["trained", "held out", "HM", "together"]))
for text in args.settings:
    if args.task == "fit":
        table.row(f"`{text}`", [fit(rows, json.loads(text), seed)[1:] for seed in args.seeds])
    else:
        table.row(f"`{text}`", [fold(json.loads(text), number) for number in range(args.folds)])

"""`--tune_images` beside the frozen tower, with no step on the prompt. Each run is printed as it ends.

With `--tuning`, `--changes '{"BLOCKS": 12}' ...` compares other constants of `training/tower.py`.
"""

import json
import sys
import time
from unittest.mock import patch

import transformers
from runner import Runner, drawn_classes, flags
from tables import print_by_set, print_gains, value

from peft_empl.numerics import unit
from peft_empl.training import tower

parser = flags(__doc__, seeds=(0, 1), suite=True)
parser.add_argument("--shots", type=int, default=16)
parser.add_argument("--changes", nargs="+", default=["{}"], help="JSON objects, each a change to the recipe")
parser.add_argument("--new_names", action="store_true", help="train half of the classes, and test the other half")
args = parser.parse_args()
frozen = Runner(args)


def cpu_seconds(work, *inputs):
    start = time.process_time()
    return work(*inputs), time.process_time() - start


def seconds_to_encode(rows):
    """Of a sample, past the cache."""
    some = rows.images[:32]
    return cpu_seconds(list, frozen.encoder.encode(some))[1] * len(rows) / len(some)


def tuned_accuracy(rows, test, seed, changes):
    tuned = Runner(args)  # tuning changes its base model
    model = tuned.model(None)
    transformers.set_seed(seed)
    with patch.dict(vars(tower), json.loads(changes)):
        verdict, seconds = cpu_seconds(tower.tune_tower, model, tuned.encoder, [rows], {})
    accuracy = tuned.accuracy(tuned.with_statistics(model.adapter, rows), test)
    before, after = (unit(one.encode(test).features[:, : model.backbone.feature_size]) for one in (frozen, tuned))
    print(
        f"{changes}: {100 * value(accuracy):.1f}, at a cosine of {(before * after).sum(1).mean():.3f}. "
        f"{seconds:.0f} CPU-seconds, {seconds / seconds_to_encode(rows):.1f} times the encoding. {verdict}",
        file=sys.stderr,
    )
    return accuracy


def scores(name, train, test, seed):
    rows = train.sample(args.shots, seed)
    if args.new_names:
        trained, new = drawn_classes(train.classes, seed)
        rows, test = rows.keep(trained), test.keep(new)
    accuracy = frozen.accuracy(frozen.with_statistics(None, rows), test)
    print(f"{name}, seed {seed}, frozen: {100 * value(accuracy):.1f}", file=sys.stderr)
    return {"frozen": [accuracy]} | {f"`{text}`": [tuned_accuracy(rows, test, seed, text)] for text in args.changes}


runs = {name: [scores(name, *rows, seed) for seed in args.seeds] for name, rows in frozen.suite().items()}
print_by_set("image tower", ["accuracy"], runs)
pairs = [(f"`{text}`", "frozen") for text in args.changes]
print_gains(["accuracy"], runs, pairs)
for name, of_set in runs.items():
    print_gains(["accuracy"], {name: of_set}, pairs, f"gain on {name}")

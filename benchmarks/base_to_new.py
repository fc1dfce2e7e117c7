"""Base-to-new, by the prompt alone: train on half of the classes, which each seed draws afresh.

"Base" and "new" choose within their half, and "all" among both.
With `--tuning`, `--changes '{"frozen_pull": 2}' ...` compares settings of the config or of the optimiser.
"""

import json
from dataclasses import fields

from runner import DEFAULTS, Runner, drawn_classes, flags, harmonic_mean, print_by_set

from peft_empl import EMPLConfig, compose

methods = ["CoOp", "CoOp with the pull", "EMPL without the energy", DEFAULTS]
parser = flags(__doc__, seeds=(0, 1, 2), methods=methods, suite=True)
parser.add_argument("--changes", nargs="+", default=[], help="JSON objects, each a change to the defaults")
parser.add_argument("--composite", action="store_true", help="train the other half too, and sum the two prompts")
args = parser.parse_args()
runner = Runner(args)


def with_changes(text, rows, seed):
    changes = json.loads(text)
    config = EMPLConfig(**{one.name: changes.pop(one.name) for one in fields(EMPLConfig) if one.name in changes})
    return runner.train(rows, config, seed, **changes)


def scores(train, test, seed):
    base, _ = drawn_classes(train.classes, seed)
    rows = train.sample(16, seed).keep(base)
    prompts = {method: runner.train_method(method, rows, seed) for method in ["zero-shot", *args.methods]}
    prompts |= {f"`{text}`": with_changes(text, rows, seed) for text in args.changes}
    halves = {}
    for name, prompt in prompts.items():
        on_base, on_new, on_all = runner.base_new_all(prompt, test, base)
        halves[name] = [on_base, on_new, harmonic_mean(on_base, on_new), on_all]
    return halves


def composite_scores(train, test, seed):
    pieces = drawn_classes(train.classes, seed)
    parts = [runner.train_method(DEFAULTS, train.sample(16, seed).keep(piece), seed) for piece in pieces]
    *alone, composite = (runner.accuracy(one, test) for one in (*parts, compose(parts, method="linear")))
    return {"the better part": [max(alone)], "the linear composite": [composite]}


def by_set(work):
    return {name: [work(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}


print_by_set("prompt", ["base", "new", "HM", "all"], by_set(scores))
if args.composite:
    print()
    print_by_set("two default prompts", ["all"], by_set(composite_scores))

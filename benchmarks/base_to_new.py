"""Base-to-new, by the prompt alone: train on half of the classes, which each seed draws afresh.

"Base" and "new" choose within their half, and "all" among both.
With `--tuning`, `--changes '{"frozen_pull": 2}' ...` compares settings of the config or of the optimiser.
"""

import json

from runner import DEFAULTS, INPUT_TOKENS, Runner, drawn_classes, flags
from tables import harmonic_mean, print_by_set, print_gains

COLUMNS = ["base", "new", "HM", "all"]

methods = ["CoOp", INPUT_TOKENS, DEFAULTS]
parser = flags(__doc__, seeds=(0, 1, 2), methods=methods, suite=True)
parser.add_argument("--changes", nargs="+", default=[], help="JSON objects, each a change to the last method")
args = parser.parse_args()
runner = Runner(args)


def scores(train, test, seed):
    base, _ = drawn_classes(train.classes, seed)
    rows = train.sample(16, seed).keep(base)
    prompts = {method: runner.train_method(method, rows, seed) for method in ["zero-shot", *args.methods]}
    if DEFAULTS in prompts and not args.changes:
        prompts[f"{DEFAULTS}, with statistics"] = runner.with_statistics(prompts[DEFAULTS], rows)
    prompts |= {
        f"`{text}`": runner.train_method(args.methods[-1], rows, seed, **json.loads(text)) for text in args.changes
    }
    halves = {}
    for name, prompt in prompts.items():
        on_base, on_new, on_all = runner.base_new_all(prompt, test, base)
        halves[name] = [on_base, on_new, harmonic_mean(on_base, on_new), on_all]
    return halves


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("prompt", COLUMNS, runs)
last = args.methods[-1]
pairs = [(last, other) for other in ["zero-shot", *args.methods[:-1]]]
print_gains(COLUMNS, runs, pairs + [(f"`{text}`", last) for text in args.changes])

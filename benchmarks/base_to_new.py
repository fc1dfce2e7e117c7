"""Base-to-new, by the prompt alone: train on half of the classes, which each seed draws afresh.

"Base" and "new" choose within their half, and "all" among both.
With `--tuning`, `--changes '{"frozen_pull": 2}' ...` compares settings of the config or of the optimiser.
"""

import json

from runner import BASE_LEARNERS, DEFAULTS, Runner, drawn_classes, flags
from tables import harmonic_mean, print_by_set, print_gains

COLUMNS = ["base", "new", "HM", "all"]

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS], suite=True)
parser.add_argument("--changes", nargs="+", default=[], help="JSON objects, each a change to the last method")
parser.add_argument("--samples", type=int, default=8, help="for the rows of sampled prediction; 0 leaves them out")
args = parser.parse_args()
runner = Runner(args)
sampled = [method for method in args.methods if method in BASE_LEARNERS and args.samples]


def halves(prompt, test, base, samples=0):
    on_base, on_new, on_all = runner.base_new_all(prompt, test, base, samples=samples)
    return [on_base, on_new, harmonic_mean(on_base, on_new), on_all]


def scores(train, test, seed):
    base, _ = drawn_classes(train.classes, seed)
    rows, found = train.sample(16, seed).keep(base), {}
    for method in ["zero-shot", *args.methods]:
        prompt = runner.train_method(method, rows, seed)
        found[method] = halves(prompt, test, base)
        if method in sampled:
            found[f"{method}, sampled"] = halves(prompt, test, base, samples=args.samples)
    for text in args.changes:
        found[f"`{text}`"] = halves(runner.train_method(args.methods[-1], rows, seed, **json.loads(text)), test, base)
    return found


runs = {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
print_by_set("prompt", COLUMNS, runs)
pairs = [(method, "zero-shot") for method in args.methods]
pairs += [(f"`{text}`", args.methods[-1]) for text in args.changes]
for method in args.methods:
    if (learner := BASE_LEARNERS.get(method)) in args.methods:
        pairs += [(method, learner)] + [(f"{method}, sampled", learner)] * (method in sampled)
print_gains(COLUMNS, runs, pairs)

"""Cross-dataset: train on one set, then test on others, whose classes the prompt never saw."""

from pathlib import Path

from runner import DEFAULTS, INPUT_TOKENS, Runner, flags, load
from tables import Table

parser = flags(__doc__, seeds=(0, 1, 2), methods=["zero-shot", "CoOp", INPUT_TOKENS, DEFAULTS])
parser.add_argument("targets", nargs="+", help="the sets to test on")
args = parser.parse_args()
runner, train = Runner(args), load(args.dataset, "train")
tests = {Path(source).name: load(source, "test") for source in (args.dataset, *args.targets)}


def scores(adapter):
    return [runner.accuracy(adapter, test) for test in tests.values()]


table = Table("method", *tests)
for method in args.methods:
    samples = {seed: train.sample(16, seed) for seed in runner.seeds_of(method)}
    adapters = [runner.train_method(method, rows, seed) for seed, rows in samples.items()]
    table.row(method, list(map(scores, adapters)))
    if method == DEFAULTS:
        adapters = map(runner.with_statistics, adapters, samples.values())
        table.row(f"{method}, with statistics", list(map(scores, adapters)))

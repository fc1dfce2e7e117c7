"""Cross-dataset, by the prompt alone: train on one set, then test on others, whose classes it never saw."""

from pathlib import Path

from runner import BASE_LEARNERS, DEFAULTS, EMPL_AND_BASE, Runner, flags, load
from tables import print_with_gains

parser = flags(__doc__, seeds=(0, 1, 2), methods=["zero-shot", *EMPL_AND_BASE, DEFAULTS])
parser.add_argument("targets", nargs="+", help="the sets to test on")
args = parser.parse_args()
runner, train = Runner(args), load(args.dataset, "train")
tests = {Path(source).name: load(source, "test") for source in (args.dataset, *args.targets)}


def scores(method, seed):
    prompt = runner.train_method(method, train.sample(16, seed), seed)
    return [runner.accuracy(prompt, test) for test in tests.values()]


rows = {method: [scores(method, seed) for seed in args.seeds] for method in args.methods}
print_with_gains("method", list(tests), rows, BASE_LEARNERS.items())

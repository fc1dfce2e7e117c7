"""Domain shift: train on one style of image, then test on each value of the test split's `domain` column."""

from runner import DEFAULTS, INPUT_TOKENS, Runner, flags, load
from tables import Table

args = flags(__doc__, seeds=(0, 1, 2), methods=["zero-shot", "CoOp", INPUT_TOKENS, DEFAULTS]).parse_args()
runner, train = Runner(args), load(args.dataset, "train")
test, domains = load(args.dataset, "test"), load(args.dataset, "test", "domain")
tests = [test.select(domains.labels == index) for index in range(len(domains.classes))]


def scores(adapter):
    return [runner.accuracy(adapter, rows) for rows in (*tests, test)]


table = Table("method", *domains.classes, "all")
for method in args.methods:
    adapters = [runner.train_method(method, train, seed) for seed in runner.seeds_of(method)]
    table.row(method, [scores(adapter) for adapter in adapters])
    if method == DEFAULTS:
        table.row(f"{method}, with statistics", [scores(runner.with_statistics(one, train)) for one in adapters])

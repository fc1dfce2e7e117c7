"""Domain shift: train on one style of image, then test on each value of the test split's `domain` column."""

from experiment import DEFAULTS, Experiment, Table, flags, load

args = flags(__doc__, methods=["zero-shot", "CoOp", DEFAULTS]).parse_args()
experiment, train = Experiment(args), load(args.dataset, "train")
test, domains = load(args.dataset, "test"), load(args.dataset, "test", "domain")
tests = [test.select(domains.labels == index) for index in range(len(domains.classes))]


def scores(adapter):
    return [experiment.accuracy(adapter, rows) for rows in (*tests, test)]


table = Table("method", *domains.classes, "all")
for method in args.methods:
    adapters = [experiment.train_method(method, train, seed) for seed in args.seeds]
    table.row(method, [scores(adapter) for adapter in adapters])
    if method == DEFAULTS:
        table.row(f"{method}, with statistics", [scores(experiment.with_statistics(one, train)) for one in adapters])

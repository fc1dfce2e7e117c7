"""Domain shift: train on one style of image, then test on each value of the test split's `domain` column."""

from runner import BASE_LEARNERS, DEFAULTS, EMPL_AND_BASE, Runner, flags, load
from tables import print_with_gains

args = flags(__doc__, seeds=(0, 1, 2), methods=["zero-shot", *EMPL_AND_BASE]).parse_args()
runner, train = Runner(args), load(args.dataset, "train")
test, domains = load(args.dataset, "test"), load(args.dataset, "test", "domain")
tests = [test.select(domains.labels == index) for index in range(len(domains.classes))]


def scores(adapter):
    return [runner.accuracy(adapter, rows) for rows in (*tests, test)]


rows = {method: [scores(runner.train_method(method, train, seed)) for seed in args.seeds] for method in args.methods}
rows[f"{DEFAULTS}, with statistics"] = [scores(runner.train_default(train, seed)) for seed in args.seeds]
print_with_gains("method", [*domains.classes, "all"], rows, BASE_LEARNERS.items())

"""Cross-dataset: train on one set, then test on others, whose classes the prompt never saw."""

from pathlib import Path

from runner import DEFAULTS, Runner, flags, load
from tables import Table

parser = flags(__doc__, methods=["zero-shot", "CoOp", DEFAULTS])
parser.add_argument("targets", nargs="+", help="the sets to test on")
args = parser.parse_args()
runner, train = Runner(args), load(args.dataset, "train")
tests = {Path(source).name: load(source, "test") for source in (args.dataset, *args.targets)}

table = Table("method", *tests)
for method in args.methods:
    adapters = [runner.train_method(method, train.sample(16, seed), seed) for seed in args.seeds]
    table.row(method, [[runner.accuracy(adapter, test) for test in tests.values()] for adapter in adapters])

"""Base-to-new: train on the first half of the classes, then test on each half and on all together."""

from runner import DEFAULTS, Runner, Table, flags, halves, harmonic_mean, load

methods = ["zero-shot", "CoOp", "unseen names alone", "EMPL, preset", DEFAULTS]
args = flags(__doc__, seeds=(0, 1, 2), methods=methods).parse_args()
runner, train, test = Runner(args), load(args.dataset, "train"), load(args.dataset, "test")
base_classes, new_classes = halves(train.classes)
shots = {seed: train.keep(base_classes).sample(16, seed) for seed in args.seeds}


def scores(adapter):
    base, new = (runner.accuracy(adapter, test.keep(classes)) for classes in (base_classes, new_classes))
    together = runner.accuracy(adapter, test), runner.calibration_error(adapter, test)
    return base, new, harmonic_mean(base, new), *together


table = Table("method", "base", "new", "HM", "all", "ECE on all")
for method in args.methods:
    adapters = {seed: runner.train_method(method, shots[seed], seed) for seed in args.seeds}
    table.row(method, [scores(adapter) for adapter in adapters.values()])
    if method == DEFAULTS:
        adapters = {seed: runner.with_statistics(adapters[seed], shots[seed]) for seed in args.seeds}
        table.row(f"{method}, with statistics", [scores(adapter) for adapter in adapters.values()])

"""Few-shot: all the classes, a few images of each, beside other classifiers on frozen features.

Each rival's constants are chosen for each set and number of images, on a third of the training rows.
"""

import sys
import time
from collections import defaultdict
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from matplotlib.figure import Figure
from probes import PROBES
from runner import DEFAULTS, Runner, flags
from tables import mean, over_sets, print_by_set, print_gains, value

from peft_empl.evaluation.metrics import Classification

NO_STEPS, DEFAULT = "`--max_steps 0`", "the default"

parser = flags(__doc__, seeds=(0, 1, 2), methods=[DEFAULTS], suite=True)
parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
parser.add_argument("--plot", help="draw accuracy over shots to this file")
args = parser.parse_args()
runner, columns, seconds = Runner(args), list(map(str, args.shots)), defaultdict(list)
pooled_size = runner.encoder.backbone.feature_size


def timed(name, shots, work, *inputs):
    start = time.process_time()
    result = work(*inputs)
    seconds[name, shots].append(time.process_time() - start)
    return result


def probe_accuracy(probe, rows, test, constants, run=lambda work, *inputs: work(*inputs)):
    x, queries = (runner.encoder.layers.scaled(runner.encode(one).features, pooled_size) for one in (rows, test))
    size, texts = None if probe.all_layers else pooled_size, runner.model(None).head_for(rows.classes).frozen.cpu()
    scores = run(probe.fit, x[:, :size].float(), rows.labels, texts, *constants)
    return runner.share(scores(queries[:, :size].float()).argmax(1) == test.labels, test)


@cache
def tuned_constants(name, set_name, shots):
    kept, aside = runner.tuning_splits([set_name])[set_name]
    probe, rows = PROBES[name], kept.sample(shots, 0)
    return max(probe.grid, key=lambda constants: value(probe_accuracy(probe, rows, aside, constants)))


def error_by_chance(adapter, test):
    """What a perfectly calibrated head would show on so few images: the labels are drawn from its own scores."""
    probabilities = runner.logits(adapter, test).softmax(1)
    draws = probabilities.multinomial(3, replacement=True, generator=torch.Generator().manual_seed(0)).T
    return np.mean(
        [Classification().compute(predictions=probabilities, references=one)["calibration_error"] for one in draws]
    )


def at_shots(set_name, train, test, shots, seed):
    rows, found = train.sample(shots, seed), {"zero-shot": runner.accuracy(None, test)}
    for name, probe in PROBES.items():
        constants = tuned_constants(name, set_name, shots)
        found[name] = probe_accuracy(probe, rows, test, constants, partial(timed, name, shots))
    heads = {NO_STEPS: timed(NO_STEPS, shots, runner.with_statistics, None, rows)}
    for method in args.methods if args.max_steps != 0 else []:
        if method == DEFAULTS:
            heads[DEFAULT] = prompt = runner.train_default(rows, seed)
            seconds[DEFAULT, shots].append(runner.last_seconds)
        else:
            prompt = runner.train_method(method, rows, seed)
        found[f"{method}, prompt alone"] = runner.accuracy(prompt, test, prompt_only=True)
    pooled = replace(data := runner.encode(rows), features=data.features[:, :pooled_size])
    found[f"{NO_STEPS}, pooled feature alone"] = runner.accuracy(runner.with_statistics(None, pooled), test)
    found |= {name: runner.accuracy(adapter, test) for name, adapter in heads.items()}
    found |= {f"calibration error: {name}": runner.calibration_error(one, test) for name, one in heads.items()}
    return found | {"calibration error by chance alone": error_by_chance(heads[NO_STEPS], test)}


def scores(set_name, train, test, seed):
    each = [at_shots(set_name, train, test, shots, seed) for shots in args.shots]
    return {row: [found[row] for found in each] for row in each[0]}


runs = {name: [scores(name, *rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
ours = NO_STEPS if args.max_steps == 0 else DEFAULT
print_by_set("images a class", columns, runs)
print_gains(columns, runs, [(ours, other) for other in [*PROBES, NO_STEPS] if other != ours])
for name, of_set in runs.items():
    less = [(ours, other) for other in ("zero-shot", NO_STEPS) if other != ours]
    print_gains(columns, {name: of_set}, less, f"gain on {name}")
for (name, shots), times in seconds.items():
    print(f"{name} at {shots} shots trains in {np.mean(times):.3f} CPU-seconds.", file=sys.stderr)

if args.plot:
    figure = Figure((8, 3.6), layout="constrained")
    axes = figure.subplots()
    for row in ["zero-shot", *PROBES, ours]:
        means = [100 * value(mean(column)) for column in zip(*over_sets(runs, row), strict=True)]
        axes.plot(args.shots, means, marker="o", label="peft-empl" if row == ours else row)
    axes.set_xscale("log", base=2)
    axes.set_xticks(args.shots, columns)
    axes.set(xlabel="images a class", ylabel="test accuracy (%)")
    figure.legend(loc="outside right upper")
    figure.savefig(args.plot)

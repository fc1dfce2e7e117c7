"""What `check` says, against the truth: its estimate, its suspects and its picks. No gradient step is taken.

With cleanlab installed, its ranking from logistic regression on the same pooled features gets a row too.
"""

import statistics
import sys
import time
from dataclasses import replace
from importlib.util import find_spec

import torch
from runner import Runner, flags
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.preprocessing import normalize
from tables import Table, print_by_set, value

from peft_empl.evaluation.estimate import estimate, left_out_scores
from peft_empl.review.findings import label_next, rank_suspects

WRONG_SHARE, LOOKED_AT, ROUNDS = 0.1, 0.15, 3

parser = flags(__doc__, seeds=range(5), suite=True)
parser.add_argument("--shots", type=int, default=8)
args = parser.parse_args()
runner, seconds = Runner(args), []


def estimated_and_true(data, test):
    model = runner.model(runner.with_statistics(None, data))
    true, start = value(runner.accuracy(model.adapter, test)), time.process_time()
    figure = estimate(model, "label", left_out_scores(model, "label", data), "")[1][0].figure
    seconds.append(time.process_time() - start)
    return [figure.value, true, abs(figure.value - true), float(figure.low <= true <= figure.high)]


def wrong_labels_found(data, generator):
    wrong = torch.randperm(len(data), generator=generator)[: round(WRONG_SHARE * len(data))]
    shifts = torch.randint(1, len(data.classes), wrong.shape, generator=generator)
    data = replace(data, labels=data.labels.index_add(0, wrong, shifts) % len(data.classes))
    base = runner.model(None)
    rankings = {"`check`": [one.row for one in rank_suspects(base, base.class_names(data.classes), data)]}
    if find_spec("cleanlab"):
        from cleanlab.rank import get_label_quality_scores

        pooled = normalize(data.features[:, : runner.encoder.backbone.feature_size])
        folds = max(min(5, int(data.counts.min())), 2)
        probabilities = cross_val_predict(
            LogisticRegression(C=100, max_iter=1000), pooled, data.labels, cv=folds, method="predict_proba"
        )
        rankings["cleanlab"] = get_label_quality_scores(data.labels.numpy(), probabilities).argsort().tolist()
    count = round(LOOKED_AT * len(data))
    return {
        name: [torch.isin(wrong, torch.tensor(rows[:count])).float().mean().item()] for name, rows in rankings.items()
    }


def after_labelling(train, test, seed, generator):
    """From one image a class, three rounds of as many more as there are classes."""
    everything, count = runner.encode(train), len(train.classes)
    first = torch.isin(everything.ids, runner.encode(train.sample(1, seed)).ids)
    picked, drawn, rest = first.clone(), first.clone(), (~first).nonzero()[:, 0]
    drawn[rest[torch.randperm(len(rest), generator=generator)[: ROUNDS * count]]] = True
    for _ in range(ROUNDS):
        labelled = everything.select(picked)
        picks = label_next(runner.model(runner.with_statistics(None, labelled)), labelled, everything, count)
        picked[[row for row, _ in picks]] = True
    given = {"random images": drawn, "the picks of `check`": picked}
    return {
        name: [runner.accuracy(runner.with_statistics(None, everything.select(rows)), test)]
        for name, rows in given.items()
    }


estimates, found, labelled = {}, {}, {}
for name, (train, test) in runner.suite().items():
    samples = [runner.encode(train.sample(args.shots, seed)) for seed in args.seeds]
    generators = [torch.Generator().manual_seed(seed) for seed in args.seeds]
    estimates[name] = [estimated_and_true(data, test) for data in samples]
    found[name] = list(map(wrong_labels_found, samples, generators))
    labelled[name] = [after_labelling(train, test, *pair) for pair in zip(args.seeds, generators, strict=True)]

table, rows = Table("set", "estimate", "test", "error of the means", "error of one run", "within the interval"), []
for name, runs in estimates.items():
    estimated, true, *others = map(statistics.mean, zip(*runs, strict=True))
    rows.append([estimated, true, abs(estimated - true), *others])
    table.row(name, rows[-1:])
table.row("the suite", [list(map(statistics.mean, zip(*rows, strict=True)))])
print(f"An estimate took at most {max(seconds):.2f} CPU-seconds.", file=sys.stderr)
print()
print_by_set("ranking", ["wrong labels found"], found)
print()
print_by_set("labelled next", ["accuracy"], labelled)

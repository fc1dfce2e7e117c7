"""What `check` says, against the truth: its estimate, its suspects, their doubts and its picks; and what
`evaluate --max_error` promises. No gradient step is taken.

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
from tables import Table, over_sets, print_by_set, value

from peft_empl.evaluation.estimate import estimate, left_out_scores
from peft_empl.evaluation.metrics import promise
from peft_empl.evaluation.report import score, with_copies_grouped
from peft_empl.review.findings import DOUBTFUL, label_next, rank_suspects

WRONG_SHARE, LOOKED_AT, ROUNDS = 0.1, 0.15, 3
MAX_ERRORS = (0.05, 0.1, 0.2)
TABLES = ("estimate", "suspects", "doubts", "picks", "promise")

parser = flags(__doc__, seeds=range(5), suite=True)
parser.add_argument("--shots", type=int, default=8)
parser.add_argument("--more_shots", type=int, default=16, help="for the doubts and the promise")
parser.add_argument("--tables", nargs="+", choices=TABLES, default=TABLES)
args = parser.parse_args()
runner, seconds = Runner(args), []


def estimated_and_true(train, test, seed):
    data = runner.encode(train.sample(args.shots, seed))
    model = runner.model(runner.with_statistics(None, data))
    true, start = value(runner.accuracy(model.adapter, test)), time.process_time()
    figure = estimate(model, "label", left_out_scores(model, "label", data), "")[1][0].figure
    seconds.append(time.process_time() - start)
    return [figure.value, true, abs(figure.value - true), float(figure.low <= true <= figure.high)]


def with_wrong_labels(data, seed):
    """And the rows that were made wrong."""
    generator = torch.Generator().manual_seed(seed)
    wrong = torch.randperm(len(data), generator=generator)[: round(WRONG_SHARE * len(data))]
    shifts = torch.randint(1, len(data.classes), wrong.shape, generator=generator)
    return replace(data, labels=data.labels.index_add(0, wrong, shifts) % len(data.classes)), wrong


def suspects(data):
    model = runner.model(runner.with_statistics(None, data))
    return rank_suspects(left_out_scores(model, "label", data, max_rows=len(data)))


def wrong_labels_found(train, test, seed):
    data, wrong = with_wrong_labels(runner.encode(train.sample(args.shots, seed)), seed)
    rankings = {"`check`": [one.row for one in suspects(data)]}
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


def doubted(train, test, seed):
    clean = runner.encode(train.sample(args.more_shots, seed))
    damaged, wrong = with_wrong_labels(clean, seed)
    of_clean, of_damaged = ({one.row for one in suspects(data) if one.doubt > DOUBTFUL} for data in (clean, damaged))
    hits = len(of_damaged & set(wrong.tolist()))
    return [len(of_clean) / len(clean), hits / len(of_damaged) if of_damaged else None, hits / len(wrong)]


def share_answered(train, test, seed):
    """Where nothing can be promised, nothing is answered."""
    model = runner.model(runner.with_statistics(None, train.sample(args.more_shots, seed)))
    scores = score(model, with_copies_grouped(model, runner.encode(test)))
    found = (promise(scores.best_scores(), ~scores.right(), scores.data.groups.numpy(), one) for one in MAX_ERRORS)
    return [scores.right().mean(), *(one["answered"] or 0.0 for one in found)]


def after_labelling(train, test, seed):
    """From one image a class, three rounds of as many more as there are classes."""
    generator = torch.Generator().manual_seed(seed)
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


def on_the_suite(measure):
    return {name: [measure(*splits, seed) for seed in args.seeds] for name, splits in runner.suite().items()}


def print_estimates():
    table = Table("set", "estimate", "test", "error of the means", "error of one run", "within the interval")
    rows = []
    for name, runs in on_the_suite(estimated_and_true).items():
        estimated, true, *others = map(statistics.mean, zip(*runs, strict=True))
        rows.append([estimated, true, abs(estimated - true), *others])
        table.row(name, rows[-1:])
    table.row("the suite", [list(map(statistics.mean, zip(*rows, strict=True)))])
    print(f"An estimate took at most {max(seconds):.2f} CPU-seconds.", file=sys.stderr)


def print_sets(measure, *columns):
    table, runs = Table("set", *columns), on_the_suite(measure)
    for name, of_seeds in runs.items():
        table.row(name, of_seeds)
    table.row("the suite", over_sets({name: [{"": run} for run in of_seeds] for name, of_seeds in runs.items()}, ""))


PRINTERS = {
    "estimate": print_estimates,
    "suspects": lambda: print_by_set("ranking", ["wrong labels found"], on_the_suite(wrong_labels_found)),
    "doubts": lambda: print_sets(
        doubted, "clean labels doubted", "of those doubted, wrong", "of the wrong ones, doubted"
    ),
    "picks": lambda: print_by_set("labelled next", ["accuracy"], on_the_suite(after_labelling)),
    "promise": lambda: print_sets(share_answered, "accuracy", *(f"answered at {one:.0%}" for one in MAX_ERRORS)),
}
for number, name in enumerate(args.tables):
    print(end="\n" * (number > 0))
    PRINTERS[name]()

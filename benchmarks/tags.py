"""Tags, beside zero-shot and logistic regression; composites of two halves; and what `check` finds.

Zero-shot gets the one threshold that suits the training images best.
With `--columns`, the values of those columns are the tags.
"""

from dataclasses import replace

import numpy as np
import torch
from runner import DEFAULTS, Runner, drawn_classes, flags, load
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from tables import Table

from peft_empl import compose
from peft_empl.data.labelled import TaggedImages
from peft_empl.evaluation.estimate import left_out_scores
from peft_empl.evaluation.metrics import multi_label_metrics, tag_metrics
from peft_empl.heads.tags import best_threshold
from peft_empl.review.findings import rank_suspects

REMOVED_SHARE = 0.1

parser = flags(__doc__, seeds=(0, 1, 2))
parser.add_argument("--shots", type=int, nargs="+", default=[4], help="images a tag; all the images are a column too")
parser.add_argument("--columns", nargs="+")
parser.add_argument("--tuning", action="store_true", help="test on a third of the training rows")
args = parser.parse_args()
runner = Runner(args)


def read(split):
    if not args.columns:
        return load(args.dataset, split)
    columns = [load(args.dataset, split, name) for name in args.columns]
    labels = torch.cat([torch.nn.functional.one_hot(one.labels, len(one.classes)).bool() for one in columns], 1)
    classes = [name for one in columns for name in one.classes]
    return TaggedImages(**vars(columns[0]) | {"classes": classes, "labels": labels})


train, test = read("train").hold_out(1 / 3, seed=0) if args.tuning else (read("train"), read("test"))
test = test.keep(train.classes, allow_new=True)


def figures(log_odds):
    present = test.labels.numpy()
    decisions = tag_metrics(log_odds >= 0, present)
    return [decisions["f1"], decisions["micro_f1"], multi_label_metrics(log_odds, present)["map"]]


def of_adapter(adapter):
    return figures(runner.logits(adapter, test).numpy())


def of_probe(rows):
    """One regression a tag, with its two kinds of image weighted alike."""
    x, queries = (
        normalize(runner.encode(one).features[:, : runner.encoder.backbone.feature_size]) for one in (rows, test)
    )
    probe = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
    return figures(np.stack([probe.fit(x, present).decision_function(queries) for present in rows.labels.T], 1))


def methods(rows, seed):
    threshold = best_threshold(runner.logits(None, rows), rows.labels)
    found = {
        "zero-shot": figures(runner.logits(None, test).numpy() - threshold),
        "logistic regression": of_probe(rows),
        "`--max_steps 0`": of_adapter(runner.with_statistics(None, rows)),
    }
    if prompt := runner.train_method(DEFAULTS, rows, seed):
        found["the default"] = of_adapter(runner.with_statistics(prompt, rows))
    half = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed)) % 2 == 0
    by_tags = [rows.keep(tags) for tags in drawn_classes(rows.classes, seed)]
    for title, halves in {"tags": by_tags, "images": [rows.select(half), rows.select(~half)]}.items():
        composite = compose([runner.with_statistics(None, one) for one in halves])
        found[f"no steps, two parts with half of the {title}"] = of_adapter(composite)
    return found


def removed_tags_found(seed):
    data = runner.encode(train)
    present = data.labels.nonzero()
    order = torch.randperm(len(present), generator=torch.Generator().manual_seed(seed))
    removed = present[order[: round(REMOVED_SHARE * len(present))]]
    damaged = replace(data, labels=data.labels.index_put(tuple(removed.T), torch.tensor(False)))
    model = runner.model(runner.with_statistics(None, damaged))
    suspects = rank_suspects(left_out_scores(model, "label", damaged, max_rows=len(damaged)))[: 2 * len(removed)]
    found = {(one.row, data.classes.index(one.label)) for one in suspects}
    return [np.mean([tuple(cell) in found for cell in removed.tolist()])]


sizes = {**{f"{shots} a tag": shots for shots in args.shots}, "all": len(train)}
runs = [[methods(train.sample(shots, seed), seed) for shots in sizes.values()] for seed in args.seeds]
table = Table("method", *(f"{size}: {metric}" for size in sizes for metric in ("macro F1", "micro F1", "mAP")))
for name in runs[0][0]:
    table.row(name, [[figure for found in run for figure in found[name]] for run in runs])
print()
Table("method", "removed tags among twice as many suspects").row("`check`", list(map(removed_tags_found, args.seeds)))

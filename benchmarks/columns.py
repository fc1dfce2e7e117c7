"""Several label columns: the share of test images with both labels right, choosing among all the pairs.

The data needs the columns `attribute` and `object`. Each seed draws so many images of each class of each column.
"""

import torch
from runner import DEFAULTS, Runner, flags, load
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from tables import Table

from peft_empl import compose

VIEWS = ("attribute", "object")
ZERO_SHOT, NO_STEPS, DEFAULT = "zero-shot, on the pairs' names", "`--max_steps 0`", "the default"
LINEAR, REGULARISED = "the linear composite", "the same with the multi-view regulariser"

parser = flags(__doc__, seeds=(0, 1, 2))
parser.add_argument("--shots", type=int, nargs="+", default=[2, 8])
parser.add_argument("--tuning", action="store_true", help="test on the training rows that were not drawn")
parser.add_argument("--multi_view", action="store_true", help="add linear composites, plain and with that regulariser")
args = parser.parse_args()
runner = Runner(args)
train, test = ({view: load(args.dataset, split, view) for view in VIEWS} for split in ("train", "test"))
pairs = [f"{attribute} {thing}" for attribute in train["attribute"].classes for thing in train["object"].classes]


def pooled(rows):
    return normalize(runner.encode(rows).features[:, : runner.encoder.backbone.feature_size])


def scores(shots, seed):
    drawn = torch.cat([train[view].sample(shots, seed).positions for view in VIEWS])
    is_drawn = torch.isin(train["object"].positions, drawn)
    rows = {view: train[view].select(is_drawn) for view in VIEWS}
    asked = {
        view: train[view].select(~is_drawn) if args.tuning else test[view].keep(train[view].classes) for view in VIEWS
    }
    truth, features = (
        asked["attribute"].labels * len(train["object"].classes) + asked["object"].labels,
        runner.encode(asked["object"]).features,
    )

    probes = [LogisticRegression(C=100, max_iter=1000).fit(pooled(rows[view]), rows[view].labels) for view in VIEWS]
    attribute, thing = (torch.tensor(probe.predict(pooled(asked["object"]))) for probe in probes)
    answers = {
        ZERO_SHOT: runner.model(None).zero_shot_logits(features, pairs).argmax(1),
        "logistic regression on each column": attribute * len(train["object"].classes) + thing,
    }
    products = {NO_STEPS: [runner.with_statistics(runner.untrained(view), rows[view]) for view in VIEWS]}
    if args.max_steps != 0:
        products[DEFAULT] = [runner.train_default(rows[view], seed, view) for view in VIEWS]
    for name, parts in products.items():
        answers[name] = runner.model(compose(parts)).logits(features, pairs).argmax(1)
    if args.multi_view:
        regularised = [
            runner.train_method(
                DEFAULTS,
                rows[view],
                seed,
                view=view,
                regularizer="multi_view",
                regularizer_words=train[other].classes,
                pair_template="{attribute} {object}",
            )
            for view, other in zip(VIEWS, reversed(VIEWS), strict=True)
        ]
        for name, parts in {LINEAR: products[DEFAULT], REGULARISED: regularised}.items():
            answers[name] = runner.model(compose(parts, method="linear")).logits(features, pairs).argmax(1)
    return {name: runner.share(chosen == truth, asked["object"]) for name, chosen in answers.items()}


runs = [[scores(shots, seed) for shots in args.shots] for seed in args.seeds]
table = Table("images a class", *map(str, args.shots))
by_row = {name: [[found[name] for found in run] for run in runs] for name in runs[0][0]}
for name, of_seeds in by_row.items():
    table.row(name, of_seeds)
for other in (ZERO_SHOT, NO_STEPS) if DEFAULT in by_row else ():
    table.gain(f"the default's gain over {other}", by_row[DEFAULT], by_row[other])
if args.multi_view:
    table.gain("the regulariser's gain", by_row[REGULARISED], by_row[LINEAR])

"""Learning from a pool of unlabelled images, beside the same head without it and StatA. No gradient step is taken.

The pool is drawn from the training rows that have no label and from half of the test rows; the other half is "outside".
In a skewed pool the class of rank k keeps a share k^−0.7 of its images. "Strangers" are a third of the classes, which
the adapter is not told of. StatA's settings were the best of a grid under `--tuning`.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from runner import Runner, flags
from tables import print_by_set

from peft_empl.adapter.changing.learning import set_pool
from peft_empl.data.features import FeatureSet

LABELS = {"no labels": (0, 1), "4 shots of half": (4, 2), "2 shots of all": (2, 1)}
KINDS = ("even", "skewed", "a third of the classes", "strangers")

parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
parser.add_argument("--kinds", nargs="+", default=KINDS, choices=KINDS)
parser.add_argument(
    "--stata",
    nargs="+",
    default=["100,0.02,1"],
    metavar="T,ALPHA,LAMBDA",
    help="its temperature, anchor and text weight",
)
args = parser.parse_args()
runner = Runner(args)


def stata(images, texts, first, temperature, alpha, text_weight, neighbours=3):
    """Zanella et al. 2025: a Gaussian mixture whose means and variances are anchored to the texts."""
    nearest = (images @ images.T).fill_diagonal_(-1).topk(neighbours)
    affinity = torch.zeros(len(images), len(images)).scatter(1, nearest.indices, nearest.values)

    def spread(labels, means):
        return labels.T @ images.square() - 2 * means * (labels.T @ images) + means.square() * labels.sum(0)[:, None]

    anchor_variance = spread(first, texts).sum(0) / len(images)
    labels, means, variances = first, texts, anchor_variance.expand_as(texts)
    for _ in range(10):
        squares = images.square() @ (1 / variances).T - 2 * images @ (means / variances).T
        likelihood = -(squares + (means.square() / variances + variances.log()).sum(1)) / 2
        for _ in range(5):
            smooth = (affinity + affinity.T) @ labels / (2 * neighbours)
            labels = (text_weight * first.clamp(min=1e-30).log() + likelihood / temperature + smooth).softmax(1)
        sizes, soft_sizes = labels.argmax(1).bincount(minlength=len(texts))[:, None], labels.sum(0)[:, None] + 1e-9
        trust = sizes / (sizes + alpha)
        means = F.normalize(trust * (labels.T @ images) / soft_sizes + (1 - trust) * texts)
        variances = trust * spread(labels, means) / soft_sizes + (1 - trust) * (
            anchor_variance + (texts - means).square()
        )
        variances = variances.clamp(min=1e-9)
    return labels


def accuracy(scores, data):
    """Strangers have the label −1, and are not judged."""
    return runner.share(scores.argmax(1) == data.labels, data, data.labels >= 0)


def run(train, test, seed, kind, shots, one_in):
    generator, count = torch.Generator().manual_seed(seed), len(train.classes)
    ranks = torch.randperm(count, generator=generator)
    known = ranks < (count * 2 // 3 if kind == "strangers" else count)
    classes = [name for name, is_known in zip(train.classes, known, strict=True) if is_known]
    with_images = [
        classes[index] for index in torch.randperm(len(classes), generator=generator)[: len(classes) // one_in]
    ]
    labelled = runner.encode(train.sample(shots, seed).keep(with_images)) if shots else None
    before = runner.with_names(labelled and runner.with_statistics(None, labelled), classes)

    both = [runner.encode(train), runner.encode(test)]
    every = FeatureSet(
        *(torch.cat([getattr(one, name) for one in both]) for name in ("features", "ids", "labels")), train.classes
    )
    outside = (torch.arange(len(every)) >= len(train)) & (torch.arange(len(every)) % 2 == 1)
    shares = {"skewed": (ranks + 1.0) ** -0.7, "a third of the classes": (ranks < count // 3).float()}.get(
        kind, torch.ones(count)
    )
    inside = (
        ~outside
        & ~torch.isin(every.ids, before.image_ids)
        & (torch.rand(len(every), generator=generator) < shares[every.labels])
    )
    every = replace(every, labels=(known.cumsum(0) - 1).where(known, -1)[every.labels], classes=classes)
    pool, others = every.select(inside), every.select(outside)

    model = runner.model(before)
    first, texts = model.logits(pool.features, classes), model.head_for(classes).frozen
    found = {"without the pool": accuracy(first, pool)}
    for text in args.stata:
        images = F.normalize(pool.features[:, : texts.shape[1]])
        labels = stata(images, texts, first.softmax(1), *map(float, text.split(",")))
        found[f"StatA {text}" if len(args.stata) > 1 else "StatA"] = accuracy(labels, pool)
    outside_before = accuracy(model.logits(others.features, classes), others)
    set_pool(model, "label", pool)
    after = model.adapter
    found["with the pool"] = accuracy(runner.logits(after, pool), pool)
    if kind == "even":
        found |= {"outside, without": outside_before, "outside, with": accuracy(runner.logits(after, others), others)}
    return found


def scores(train, test, seed):
    rows = {}
    for kind in args.kinds:
        for found in (run(train, test, seed, kind, *given) for given in LABELS.values()):
            for name, value in found.items():
                rows.setdefault(f"{kind}: {name}", []).append(value)
    return rows


print_by_set(
    "pool", list(LABELS), {name: [scores(*rows, seed) for seed in args.seeds] for name, rows in runner.suite().items()}
)

"""The head on ready features of a trained CLIP, beside other classifiers on frozen features. No model is loaded.

    python benchmarks/clip_features.py dtd.npz cars.npz

A file holds unit features `x_train` and `x`, their labels `y_train` and `y`, the names' unit features `t`, and the
logit `scale`. Each rival's constants are chosen for each set and number of images, on a third of the training rows.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from probes import PROBES
from sklearn.metrics import average_precision_score
from tables import Figure, mean, print_by_set, share, value
from torch import Tensor

from peft_empl.backbones.layers import POOLED
from peft_empl.heads.classes import ClassHead, ClassModel, FilterHead
from peft_empl.heads.fitting import fit_class_weights, prior_weights
from peft_empl.heads.head import NameFeatures
from peft_empl.heads.pool import learn_pool
from peft_empl.heads.retrieval import Retrieval
from peft_empl.heads.statistics import ClassStatistics, measure, merge, truncate
from peft_empl.heads.weights import ClassWeights

RIVALS = ("Tip-Adapter", "LP++", "GDA")
#: Of the classes, for a search or a filter each.
QUERIES = 40


@dataclass(frozen=True)
class Images:
    x: Tensor
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> "Images":
        return Images(self.x[rows], self.labels[rows])

    def places(self, seed: int) -> Tensor:
        """Each row's place in its class, in a random order."""
        order, places = shuffled(len(self.x), seed), torch.empty_like(self.labels)
        for label in self.labels.unique():
            rows = order[self.labels[order] == label]
            places[rows] = torch.arange(len(rows))
        return places

    def sample(self, shots: int, seed: int) -> "Images":
        return self[self.places(seed) < shots]

    def hold_out(self) -> tuple["Images", "Images"]:
        is_aside = self.places(seed=100) % 3 == 2
        return self[~is_aside], self[is_aside]

    def accuracy(self, logits: Tensor) -> Figure:
        return share(logits.argmax(1) == self.labels, torch.arange(len(self.x)))


@dataclass(frozen=True)
class Features:
    train: Images
    test: Images
    texts: NameFeatures

    @classmethod
    def read(cls, path: Path) -> "Features":
        with np.load(path) as file:
            train, test = (
                Images(F.normalize(torch.tensor(file[x]).float()), torch.tensor(file[y]).long())
                for x, y in (("x_train", "y_train"), ("x", "y"))
            )
            texts = F.normalize(torch.tensor(file["t"]).float())
            return cls(train, test, NameFeatures(texts, texts, float(file["scale"]), 0.0))

    @property
    def num_classes(self) -> int:
        return len(self.texts.frozen)

    def zero_shot(self, x: Tensor) -> Tensor:
        return self.texts.scale * x @ self.texts.frozen.T

    def learn(self, rows: Images) -> ClassModel:
        statistics = truncate(measure([(rows.x, rows.labels)], self.num_classes), [rows.x.shape[1]])
        return ClassModel(statistics, POOLED, fit_class_weights(rows.x, rows.labels, self.texts, POOLED, ()))

    def joined(self, statistics: Sequence[ClassStatistics], weights: ClassWeights) -> ClassModel:
        places = [torch.arange(self.num_classes)] * len(statistics)
        return ClassModel(merge(statistics, places, self.num_classes), POOLED, weights)

    def accuracy(self, model: ClassModel, images: Images) -> Figure:
        return images.accuracy(ClassHead.among_all(self.texts, model)(images.x))


def shuffled(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def ours(data: Features, shots: int, seed: int) -> Figure:
    return data.accuracy(data.learn(data.train.sample(shots, seed)), data.test)


def rival(data: Features, name: str, shots: int, seeds: Sequence[int]) -> list[Figure]:
    def accuracy(rows: Images, asked: Images, constants: tuple[float, ...]) -> Figure:
        return asked.accuracy(PROBES[name].fit(rows.x, rows.labels, data.texts.frozen, *constants)(asked.x))

    kept, aside = data.train.hold_out()
    best = max(PROBES[name].grid, key=lambda constants: value(accuracy(kept.sample(shots, 0), aside, constants)))
    return [accuracy(data.train.sample(shots, seed), data.test, best) for seed in seeds]


def few_shot(data: Features, shots: Sequence[int], seeds: Sequence[int]) -> list[dict[str, list[Figure]]]:
    rivals = {name: [rival(data, name, count, seeds) for count in shots] for name in RIVALS}
    return [
        {
            "zero-shot": [data.test.accuracy(data.zero_shot(data.test.x))] * len(shots),
            **{name: [of_seeds[place] for of_seeds in by_shots] for name, by_shots in rivals.items()},
            "peft-empl": [ours(data, count, seed) for count in shots],
        }
        for place, seed in enumerate(seeds)
    ]


def in_halves(data: Features, shots: Sequence[int], seed: int) -> dict[str, list[Figure]]:
    """Among all the classes: with one half trained and the other known by name, and with two halves composed."""
    is_first, half, both = shuffled(data.num_classes, seed) < data.num_classes // 2, [], []
    for rows in (data.train.sample(count, seed) for count in shots):
        parts = [data.learn(rows[is_first[rows.labels] == side]) for side in (True, False)]
        weights = ClassWeights.mean([part.weights for part in parts], data.num_classes)
        half.append(data.accuracy(parts[0], data.test))
        both.append(data.accuracy(data.joined([part.statistics for part in parts], weights), data.test))
    return {"half of the classes trained": half, "two halves, composed": both}


def pools(data: Features, seed: int) -> dict[str, list[Figure]]:
    """The gain on the pool's own images, which are test images. A skewed pool keeps k^−0.7 of its k-th class."""
    ranks, count = shuffled(data.num_classes, seed), data.num_classes
    shares = [torch.ones(count), (ranks + 1.0) ** -0.7, (ranks < count // 3).float()]
    draws = torch.rand(len(data.test.x), generator=torch.Generator().manual_seed(seed))
    no_images = ClassStatistics.empty(count, data.test.x.shape[1])
    starts = {
        "no labels": ClassModel(no_images, POOLED, prior_weights((), 1, count, False)),
        "2 shots": data.learn(data.train.sample(2, seed)),
    }

    def gain(model: ClassModel, pool: Images) -> Figure:
        logits = ClassHead.among_all(data.texts, model)(pool.x)
        statistics, weights = learn_pool(pool.x, torch.arange(len(pool.x)), logits, data.texts, model)
        return data.accuracy(data.joined([model.statistics, statistics], weights), pool) - pool.accuracy(logits)

    kinds = [data.test[draws < kept[data.test.labels]] for kept in shares]
    return {title: [gain(model, pool) for pool in kinds] for title, model in starts.items()}


def searches(data: Features, seed: int) -> dict[str, list[float]]:
    """Mean average precision among the test images, from 1 and from 4 examples."""
    pile, retrieval = data.test, Retrieval(data.test.x.clone(), POOLED, data.test.x.shape[1])

    def scores(text: Tensor | None, like: Tensor | None) -> Tensor:
        rows, ranked = retrieval.ranking(text, like)
        return ranked[rows.argsort()]

    ways = {
        "the name alone": lambda text, like: scores(text, None),
        "plain cosine": lambda text, like: pile.x @ like.mean(0),
        "search": lambda text, like: scores(None, like),
        "search, with the name": scores,
    }
    labels = pile.labels.unique()[shuffled(len(pile.labels.unique()), seed)[:QUERIES]]

    def precision(way, examples: Images) -> float:
        found = (way(data.texts.frozen[label], examples.x[examples.labels == label]) for label in labels)
        return mean(
            [average_precision_score(pile.labels == label, one) for label, one in zip(labels, found, strict=True)]
        )

    samples = [data.train.sample(count, seed) for count in (1, 4)]
    return {name: [precision(way, examples) for examples in samples] for name, way in ways.items()}


def filters(data: Features, seed: int) -> dict[str, list[float]]:
    """The shares of each class that its filter keeps, and of the other classes that it refuses."""

    def rates(rows: Images, label: Tensor) -> list[float]:
        text = data.texts.frozen[label][None]
        alone = replace(data, texts=replace(data.texts, tuned=text, frozen=text))
        model = alone.learn(Images(own := rows.x[rows.labels == label], torch.zeros(len(own), dtype=torch.long)))
        is_kept = FilterHead(ClassHead.among_all(alone.texts, model))(data.test.x)[:, 0] >= 0
        is_own = data.test.labels == label
        return [is_kept[is_own].float().mean().item(), 1 - is_kept[~is_own].float().mean().item()]

    labels = data.test.labels.unique()[shuffled(len(data.test.labels.unique()), seed)[:QUERIES]]
    samples = {f"{count} of a class": data.train.sample(count, seed) for count in (1, 4, 8)}
    return {title: list(mean([rates(rows, label) for label in labels])) for title, rows in samples.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--shots", type=int, nargs="+", default=[1, 2, 4, 16])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--json", action="store_true", help="print only the head's accuracy, as one object")
    parser.add_argument("--uses", action="store_true", help="print new names, composites, pools, search and filters")
    parser.add_argument("--tuning", action="store_true", help="test on a third of the training rows")
    args = parser.parse_args()
    sets, columns = {path.stem: Features.read(path) for path in args.files}, list(map(str, args.shots))
    if args.tuning:
        sets = {name: Features(*data.train.hold_out(), data.texts) for name, data in sets.items()}

    def print_table(title: str, columns: Sequence[str], measured) -> None:
        print_by_set(
            title, columns, {name: [measured(data, seed) for seed in args.seeds] for name, data in sets.items()}
        )
        print()

    def percent(data: Features, shots: int) -> float:
        return round(100 * value(mean([ours(data, shots, seed) for seed in args.seeds])), 2)

    if args.json:
        print(json.dumps({name: {shots: percent(data, shots) for shots in args.shots} for name, data in sets.items()}))
    elif args.uses:
        print_table("images a class", columns, lambda data, seed: in_halves(data, args.shots, seed))
        print_table("a pool's gain", ["even", "skewed", "a third of the classes"], pools)
        print_table("mean average precision", ["1 example", "4 examples"], searches)
        print_table("a filter from", ["kept", "refused"], filters)
    else:
        runs = {name: few_shot(data, args.shots, args.seeds) for name, data in sets.items()}
        print_by_set("images a class", columns, runs)


main()

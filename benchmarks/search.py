"""Search, and one class as a filter. Examples come from the training rows, and the test rows are the pile.

python benchmarks/search.py DATA
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
import torch
import transformers
from PIL import Image
from runner import flags, load
from sklearn.metrics import average_precision_score
from tables import Table, print_by_set
from torch import Tensor

from peft_empl.adapter.changing.learning import add_images
from peft_empl.adapter.model import AdaptedModel
from peft_empl.adapter.opening import open_model
from peft_empl.data.features import Batch, FeatureSet, ImageEncoder
from peft_empl.data.pile import list_pile, read_pile
from peft_empl.heads.classes import answering
from peft_empl.heads.retrieval import Retrieval
from peft_empl.numerics import unit

EXAMPLES, FILTER_IMAGES = (1, 4), (1, 4, 8)
#: The class of a filter whose name says nothing.
CODE = "class 7"

# In a process of its own, as a user's second query is. Its peak of memory is no lower than this process's.
QUERY = """
import json, resource, sys, time
from peft_empl import PromptClassifier
model, device, dtype, pile, example = json.loads(sys.argv[1])
classifier = PromptClassifier.from_pretrained(model, device, dtype)
start = time.process_time()
found = classifier.search(pile, "red car", like=example)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
print(json.dumps([len(found), time.process_time() - start, peak]))
"""


def drawn(data: FeatureSet, seed: int) -> list[Tensor]:
    """Each class's rows, shuffled."""
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
    return [order[data.labels[order] == label] for label in range(len(data.classes))]


def searches(model: AdaptedModel, train: FeatureSet, pile: FeatureSet, seed: int) -> dict[str, list[float]]:
    """Mean average precision, with a query for each class."""
    size = model.backbone.feature_size
    retrieval, pooled = Retrieval(pile.features.clone(), model.layers, size), unit(pile.features[:, :size])
    texts = model.frozen_features(model.class_names(train.classes), model.zero_shot_opening()).cpu()

    def scores(text: Tensor | None, like: Tensor | None) -> Tensor:
        rows, ranked = retrieval.ranking(text, like)
        return ranked[rows.argsort()]

    ways = {
        "the name alone": lambda text, like: scores(text, None),
        "plain cosine": lambda text, like: pooled @ unit(like[:, :size]).mean(0),
        "search": lambda text, like: scores(None, like),
        "search, with the name": scores,
    }
    queries = [(label, rows) for label, rows in enumerate(drawn(train, seed)) if pile.counts[label]]

    def precision(way: Any, count: int) -> float:
        each = (
            average_precision_score(pile.labels == label, way(texts[label], train.features[rows[:count]]))
            for label, rows in queries
        )
        return sum(each) / len(queries)

    return {name: [precision(way, count) for count in EXAMPLES] for name, way in ways.items()}


def filters(base: AdaptedModel, train: FeatureSet, test: FeatureSet, seed: int) -> dict[str, list[float]]:
    """The shares of each class that its filter keeps, and of the other classes that it refuses."""
    by_class = drawn(train, seed)

    def learned(rows: Tensor, classes: Sequence[str]) -> AdaptedModel:
        model, data = base.holding(base.adapter), replace(train.select(rows), classes=classes).without_empty_classes()
        add_images(model, model.adapter.settings.view, model.class_names(data.classes), data)
        return model

    def rates(heads: Sequence[Any]) -> list[float]:
        kept = [base.run(answering(head), test.features)[:, 0] >= 0 for head in heads]
        pairs = [(one[test.labels == label], ~one[test.labels != label]) for label, one in enumerate(kept)]
        return torch.tensor([[side.float().mean() for side in pair] for pair in pairs]).nanmean(0).tolist()

    def alone(count: int, classes: Sequence[str]) -> list[float]:
        return rates([learned(rows[:count], classes).head_for() for rows in by_class])

    most = FILTER_IMAGES[-1]
    of_all = learned(torch.cat([rows[:most] for rows in by_class]), train.classes)
    return {
        **{f"{count} image" + "s" * (count > 1): alone(count, train.classes) for count in FILTER_IMAGES},
        f"{most}, named `{CODE}`": alone(most, [CODE] * len(train.classes)),
        f"{most}, one class of an adapter of all": rates([of_all.head_for([name]) for name in train.classes]),
    }


def time_query(encoder: ImageEncoder, count: int, options: Sequence[Any]) -> list[str]:
    """On empty files, whose made-up features are in a cache of their own. Reading any of them would lose its row."""

    def made_up(*_: Any, **__: Any) -> Iterator[Batch]:
        for rows in torch.arange(count).split(1000):
            yield Batch(rows.tolist(), [], torch.randn(len(rows), encoder.size), {})

    with tempfile.TemporaryDirectory() as scratch, patch.dict(os.environ, PEFT_EMPL_CACHE=f"{scratch}/cache"):
        (pile := Path(scratch, "pile")).mkdir()
        for number in range(count):
            (pile / f"{number}.jpg").touch()
        with patch.object(encoder, "batches", made_up):
            read_pile(encoder, list_pile([str(pile)]))
        Image.effect_noise((64, 64), 50).save(example := f"{scratch}/example.png")
        command = [sys.executable, "-c", QUERY, json.dumps([*options, str(pile), example])]
        found, seconds, peak = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return [f"{found:,}", f"{seconds:.1f}", f"{peak / 1e9:.1f}"]


def main() -> None:
    parser = flags(__doc__, seeds=(0, 1, 2), suite=True)
    parser.add_argument("--pile_sizes", type=int, nargs="*", default=[25_000, 50_000, 100_000], help="to time")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    model, encoder = open_model(args.model, args.device, args.dtype)

    searched, filtered = {}, {}
    for name in args.sets:
        rows = load(args.data / name, "train")
        splits = rows.hold_out(1 / 3, seed=0) if args.tuning else (rows, load(args.data / name, "test"))
        train, test = (one.keep(rows.classes, allow_new=True).encode(encoder, progress=False) for one in splits)
        searched[name] = [searches(model, train, test, seed) for seed in args.seeds]
        filtered[name] = [filters(model, train, test, seed) for seed in args.seeds]
    print_by_set("mean average precision", ["1 example", "4 examples"], searched)
    print()
    print_by_set("a filter from", ["kept", "refused"], filtered)

    if args.pile_sizes:
        print()
        Table("cached images", "CPU-seconds", "peak memory, GB")
    for count in args.pile_sizes:
        print("| " + " | ".join(time_query(encoder, count, [args.model, args.device, args.dtype])) + " |", flush=True)


main()

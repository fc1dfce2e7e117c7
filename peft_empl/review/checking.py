"""What is wrong with a dataset, and how good a classifier it will give: the steps behind `peft-empl check`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..adapter.changing.intake import choose_cropping, match_descriptions
from ..adapter.opening import open_model
from ..backbones.loading import DEFAULT_MODEL
from ..data.descriptions import read_descriptions
from ..data.images import ImageSource, path_of
from ..data.sources import describe, training_rows
from ..data.splits import ReadOptions, load_splits
from ..data.unlabelled import encode_pool, read_pool
from ..messages import some
from ..outputs import Output
from .findings import Findings, examine
from .page import write_page
from .table import Table, next_commands


def check(
    dataset: Any,
    *,
    model: str | os.PathLike[str] | None = None,
    unlabelled: Any = None,
    report: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    descriptions: Any = None,
    label_column: str | Sequence[str] | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    backend: str | None = None,
    overwrite: bool = False,
    **reading: Any,
) -> dict[str, Any]:
    """Estimate accuracy, and find doubtful labels, duplicates and the images to label next. It needs no adapter.

    Args:
        dataset: Labelled images, as for `fit`.
        model: The base model's folder or Hub id. None: SigLIP.
        unlabelled: A folder or `Dataset` of images from which to pick those to label next.
        report: An HTML page to write, on which to review the findings.
        classes: Keep only these classes' rows.
        descriptions: From labels to the text or texts that the model reads for each; or a file of those.
        label_column: The column of labels. With several, each one's findings are under "views".
        device: Where the model runs. None: a GPU if there is one.
        dtype: The image tower's precision. None: the fastest that is safe.
        backend: What runs the image tower: "torch" or "openvino".
        overwrite: Replace `report` even if it has been edited, or is not ours.
        reading: How the dataset is read: `image_column`, `image_dir`, `label_separator` and `dataset_config`.

    Returns:
        What `peft-empl check --json` prints.
    """
    columns = [label_column] if isinstance(label_column, str) else list(label_column or [])
    if len(set(columns)) < len(columns):
        raise ValueError(f"A label column is named twice: {some(columns)}.")
    if report is not None and not os.fspath(report).lower().endswith((".html", ".htm")):
        raise ValueError(f"`report` is written as a page, so {os.fspath(report)!r} must end in .html.")
    page = None if report is None else Output(report, overwrite)
    options = [ReadOptions(column, **reading) for column in columns] or [ReadOptions(**reading)]
    splits = load_splits(dataset, options[0])
    every = [training_rows(splits, one, classes).without_empty_classes() for one in options]
    if any(len(rows.classes) < 2 - rows.multi_label for rows in every):
        raise ValueError("`check` needs two classes or more.")
    if report is not None and every[0].holds_features:
        raise ValueError("The page shows images, and this dataset has only their features.")
    texts = match_descriptions(read_descriptions(descriptions or {}), [name for rows in every for name in rows.classes])
    pile = None if unlabelled is None else read_pool(unlabelled)
    base, encoder = open_model(model or DEFAULT_MODEL, device, dtype, backend=backend, is_base_model=True)
    names = [base.class_names(rows.classes, texts) for rows in every]  # a bad name stops us before encoding

    choose_cropping(base, encoder, every[0])
    encoded = []
    for rows in every:
        print(describe({"train": rows}), file=sys.stderr)
        encoded.append(rows.encode(encoder))
    pile, pool = ([], None) if pile is None else encode_pool(encoder, pile, dropped=every[0].dropped)
    found = [examine(base, *view, pool) for view in zip(names, every, encoded, strict=True)]
    if page is not None:
        table = Table(splits, options, found)
        paths = {"model": model, "descriptions": descriptions, "unlabelled": unlabelled}
        words = {"classes": classes, "device": device, "dtype": dtype, "backend": backend}
        write_page(page, table, found, pile, pool, next_commands(table, dataset, options[0], report, paths, words))
    results = [_as_json(findings, None if pool is None else pile) for findings in found]
    return results[0] if len(results) == 1 else {"views": dict(zip(columns, results, strict=True))}


def _as_json(findings: Findings, pile: Sequence[ImageSource] | None) -> dict[str, Any]:
    name_of = findings.rows.name_of
    result = {
        **findings.figures,
        "suspects": [
            {"image": name_of(one.row), "label": one.label, "suggested": one.suggested, "doubt": one.doubt}
            for one in findings.suspects
        ],
        "duplicates": [list(map(name_of, group)) for group in findings.duplicates],
    }
    if pile is not None:
        result["label_next"] = [path_of(pile[row]) or f"unlabelled image {row}" for row, _ in findings.picks]
    return result

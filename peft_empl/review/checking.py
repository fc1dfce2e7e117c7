"""What is wrong with a dataset, and how good a classifier it will give: the steps behind `peft-empl check`."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from ..adapter.adding import match_descriptions
from ..adapter.opening import open_model
from ..backbones.loading import DEFAULT_MODEL
from ..data.descriptions import read_descriptions
from ..data.images import path_of
from ..data.sources import describe, read_training_rows
from ..data.splits import ReadOptions
from ..data.unlabelled import encode_pool, read_pool
from ..outputs import page_output
from .findings import find_duplicates, label_next, learned, rank_suspects, trust
from .page import write_page

LEAST_TO_LABEL_NEXT = 20


def check(
    dataset: Any,
    *,
    model: str | os.PathLike[str] | None = None,
    unlabelled: Any = None,
    report: str | os.PathLike[str] | None = None,
    classes: Sequence[str] | None = None,
    descriptions: Any = None,
    label_column: str | Sequence[str] | None = None,
    device: Any = None,
    dtype: Any = None,
    backend: str | None = None,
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
        reading: How the dataset is read: `image_column`, `image_dir`, `label_separator` and `dataset_config`.

    Returns:
        What `peft-empl check --json` prints.
    """
    columns = [label_column] if label_column is None or isinstance(label_column, str) else list(label_column)
    if report is not None:
        if not os.fspath(report).lower().endswith((".html", ".htm")):
            raise ValueError(f"`report` is written as a page, so {os.fspath(report)!r} must end in .html.")
        page_output(report).check()
    every = [
        read_training_rows(dataset, ReadOptions(one, **reading), classes).without_empty_classes() for one in columns
    ]
    if any(len(rows.classes) < 2 - rows.multi_label for rows in every):
        raise ValueError("`check` needs two classes or more.")
    if report is not None and (len(every) > 1 or every[0].multi_label):
        raise ValueError("The page takes one column with one label an image.")
    texts = match_descriptions(read_descriptions(descriptions or {}), [name for rows in every for name in rows.classes])
    pool_images = [] if unlabelled is None else read_pool(unlabelled)
    base, encoder = open_model(model or DEFAULT_MODEL, device, dtype, backend=backend, is_base_model=True)
    names = [base.class_names(rows.classes, texts) for rows in every]  # a bad name stops us before encoding

    found = {}
    for column, rows, own_names in zip(columns, every, names, strict=True):
        print(describe({"train": rows}), file=sys.stderr)
        data = rows.encode(encoder)
        trained = learned(base, own_names, data)
        suspects, duplicates = rank_suspects(base, own_names, data), find_duplicates(trained, data)
        findings = found[column] = {
            **trust(trained, data),
            "suspects": [
                {"image": rows.name_of(one.row), "label": one.label, "suggested": one.suggested, "doubt": one.doubt}
                for one in suspects
            ],
            "duplicates": [[rows.name_of(row) for row in group] for group in duplicates],
        }
        picks = []
        if pool_images:
            pool_images, pool = encode_pool(encoder, pool_images)
            picked = label_next(trained, data, pool, max(len(rows.classes), LEAST_TO_LABEL_NEXT))
            findings["label_next"] = [path_of(pool_images[row]) or f"unlabelled image {row}" for row, _ in picked]
            picks = [(pool_images[row], guess) for row, guess in picked]
        if report is not None:
            write_page(report, findings, rows, data.ids, [one.row for one in suspects], duplicates, picks)
    return findings if len(found) == 1 else {"views": found}

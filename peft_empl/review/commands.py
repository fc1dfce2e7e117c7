"""The commands that the page shows, which take its saved table as this run took the dataset."""

import os
from collections.abc import Mapping
from typing import Any

from ..data.splits import ReadOptions
from .table import Table


def next_commands(
    table: Table, dataset: Any, options: ReadOptions, report: Any, paths: Mapping[str, Any], words: Mapping[str, Any]
) -> dict[str, Any]:
    """The `flags` of `train` and `check`, and the `dataset` that the table replaces. `paths` and `words` are ours."""
    flags: dict[str, Any] = {name: _whole(path) for name, path in paths.items() if isinstance(path, str | os.PathLike)}
    flags |= {name: str(word).removeprefix("torch.") for name, word in words.items() if word}
    flags["image_column"] = options.image_column and table.image_column
    flags["label_column"] = table.label_columns if table.label_columns != ["label"] else None
    if any(row.path and not os.path.isabs(row.path) and "://" not in row.path for row in table.rows):
        flags["image_dir"] = _whole(options.image_dir or dataset)  # an archive
    training = flags | {"unlabelled": None} if any(table.are_tags) else flags  # tags take no pseudo-labels
    return {
        "dataset": _whole(dataset) if isinstance(dataset, str | os.PathLike) else "a dataset in memory",
        "flags": {"train": training | {"output_dir": "adapter"}, "check": flags | {"report": _whole(report)}},
        "isWindows": os.name == "nt",
    }


def _whole(name: str | os.PathLike[str]) -> str:
    """So that the command runs in any folder. A Hub id stays as it is."""
    path = os.path.abspath(os.path.expanduser(name))
    return path if os.path.exists(path) or path.lower().endswith((".html", ".htm")) else os.fspath(name)

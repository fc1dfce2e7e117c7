"""The commands that the page shows, which take its saved table as this run took the dataset."""

import os
import shlex
import subprocess
from collections.abc import Mapping
from typing import Any

from ..data.splits import ReadOptions
from .table import Table


def next_commands(
    table: Table, dataset: Any, options: ReadOptions, report: Any, paths: Mapping[str, Any], words: Mapping[str, Any]
) -> dict[str, str]:
    """For `train` and `check`, what follows `--dataset TABLE`. `paths` and `words` are this run's flags by name."""
    flags = {name: _whole(value) for name, value in paths.items() if isinstance(value, str | os.PathLike)} | dict(words)
    flags["image_column"] = options.image_column and table.image_column
    flags["label_column"] = table.label_columns if table.label_columns != ["label"] else None
    if any(row.path and not os.path.isabs(row.path) and "://" not in row.path for row in table.rows):
        flags["image_dir"] = _whole(options.image_dir or dataset)  # an archive
    training = flags | {"unlabelled": None} if any(table.are_tags) else flags  # tags take no pseudo-labels
    return {"train": _line(training | {"output_dir": "adapter"}), "check": _line(flags | {"report": _whole(report)})}


def _whole(name: str | os.PathLike[str]) -> str:
    """So that the command runs in any folder. A Hub id stays as it is."""
    path = os.path.abspath(os.path.expanduser(name))
    return path if os.path.exists(path) or path.lower().endswith((".html", ".htm")) else os.fspath(name)


def _line(flags: Mapping[str, Any]) -> str:
    words = []
    for name, value in flags.items():
        if value:
            values = value if isinstance(value, list | tuple) else [value]
            words += [
                f"--{name}",
                *(str(one).removeprefix("torch.") if name == "dtype" else str(one) for one in values),
            ]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

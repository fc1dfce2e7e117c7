"""What `datasets` itself has written: a saved dataset, or a copy of a Hub dataset's repository."""

import glob
from pathlib import Path
from typing import Any

import datasets

from ..files import Folder, scratch_folder
from ..options import ReadOptions
from ..split_names import split_in


def is_saved(folder: Folder) -> bool:
    names = {path.name for path in folder.files}
    return "dataset_dict.json" in names or {"state.json", "dataset_info.json"} <= names


def is_repository(folder: Folder, options: ReadOptions) -> bool:
    files = [path for path in folder.all_files if path.suffix == ".parquet"]
    loose = {split_in(path.stem) for path in files if path.parent == folder.path}
    return (len(files) > len(loose) or bool(files and options.dataset_config)) and not folder.images


def read_repository(folder: Folder, options: ReadOptions) -> Any:
    scratch, path = scratch_folder(), folder.path
    # `datasets` would read such a path as a pattern, and the shards in a bin as data.
    if glob.has_magic(str(path)) or any(inner.leftovers for inner in folder.tree()):
        path = _mirrored(folder, scratch / "dataset")
    try:
        return datasets.load_dataset(str(path), options.dataset_config, cache_dir=str(scratch))
    except (ValueError, datasets.exceptions.DatasetsError) as error:
        hint = " Choose with `--dataset_config`." if "config" in str(error).lower() else ""
        raise ValueError(f"Cannot read the parquet files in {str(folder.path)!r}: {error}{hint}") from error


def _mirrored(folder: Folder, mirror: Path) -> Path:
    for path in folder.all_files:
        (link := mirror / path.relative_to(folder.path)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return mirror

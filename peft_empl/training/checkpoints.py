"""A checkpoint is whole or ignored, and belongs to the data that it was made on."""

import json
import warnings
from pathlib import Path

import torch

from ..adapter.state import AdapterState
from ..cache import digest
from ..data.features import FeatureSet
from ..tuner.saved import SavedAdapter

#: The Trainer writes this last.
LAST_FILE = "trainer_state.json"
DATA_FILE = "data_digest.txt"


def digest_of(data: FeatureSet) -> str:
    return digest([data.ids, data.labels, json.dumps(list(data.classes))])


def begin(folder: Path, data_digest: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / LAST_FILE).unlink(missing_ok=True)
    (folder / DATA_FILE).write_text(data_digest)


def is_whole(folder: Path) -> bool:
    try:
        return "global_step" in json.loads((folder / LAST_FILE).read_bytes())
    except (OSError, ValueError):
        return False


def to_resume(output_dir: str, asked: str | bool) -> str:
    """The checkpoint that is named, or with True the newest whole one."""
    folders = sorted(Path(output_dir).glob("checkpoint-*")) if asked is True else [Path(str(asked))]
    whole = [folder for folder in folders if is_whole(folder)]
    if not whole:
        raise ValueError(
            f"There is no whole checkpoint in {output_dir if asked is True else str(asked)!r} to resume from."
        )
    for folder in (folder for folder in folders if folder not in whole):
        warnings.warn(f"{str(folder)!r} was not written to its end, and is passed over.", stacklevel=2)
    return str(max(whole, key=lambda folder: ((folder / LAST_FILE).stat().st_mtime_ns, len(folder.name), folder.name)))


def check_same_run(folder: str, present: AdapterState, data_digest: str) -> None:
    saved, recorded = SavedAdapter.load(folder).state, Path(folder, DATA_FILE)
    same_classes = [part.classes for part in saved.parts] == [part.classes for part in present.parts]
    # The first release's checkpoints have no digest.
    same_images = (
        recorded.read_text() == data_digest if recorded.exists() else torch.equal(saved.image_ids, present.image_ids)
    )
    if not (same_classes and same_images):
        raise ValueError(f"Cannot resume from {folder!r}: it was made on other images or classes.")
    if saved.contexts.shape != present.contexts.shape:
        raise ValueError(f"Cannot resume from {folder!r}: its context has another shape.")

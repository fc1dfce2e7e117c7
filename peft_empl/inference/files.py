"""Predictions for files and folders, as `peft-empl predict` reports them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..data.images import UnreadableImageError, images_in
from ..methods.prediction import Scoring
from .classifier import PromptClassifier

#: From this many files on, the cache is worth the time that it takes to hash the vision tower.
MANY_FILES = 32
SECONDS_BEFORE_PROGRESS = 3


def expand(paths: Sequence[str]) -> list[str]:
    """The paths in the order given, each folder replaced by its images."""
    files: list[str] = []
    for path in paths:
        files += map(str, images_in(Path(path))) if Path(path).is_dir() else [path]
    if not any(Path(file).exists() for file in files):
        raise FileNotFoundError(f"There is no file or folder {files[0]!r}.")
    return files


def predict_files(
    classifier: PromptClassifier,
    files: Sequence[str],
    classes: Sequence[str] | None,
    scoring: Scoring,
    allow_none: bool = False,
    top_k: int | None = None,
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    """An answer for each image, or the reason why it cannot be read."""
    head, is_product = (
        classifier.head(classes, scoring),
        classes is None and not scoring.view and len(classifier.views) > 1,
    )
    views = {view: classifier.head(None, replace(scoring, view=view)) for view in classifier.views if is_product}
    with tqdm(total=len(files), desc="Predicting", unit="image", delay=SECONDS_BEFORE_PROGRESS, leave=False) as bar:
        for batch in classifier.encoder.encode_files(files, cached=len(files) >= MANY_FILES):
            yield from batch.errors
            if batch.files:
                by_view = {
                    view: classifier.answers(one, batch.features, allow_none, top_k) for view, one in views.items()
                }
                for row, answer in enumerate(classifier.answers(head, batch.features, allow_none, top_k)):
                    extra = {"views": {view: by_view[view][row] for view in views}} if views else {}
                    yield {"image": batch.files[row], **answer, **extra}
            bar.update(len(batch.files) + len(batch.errors))

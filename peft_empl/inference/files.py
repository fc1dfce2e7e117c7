"""Predictions for files and folders, as `peft-empl predict` reports them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..data.images import UnreadableImageError, images_in
from .classifier import PromptClassifier


def expand(paths: Sequence[str]) -> list[str]:
    """The paths in the order given, each folder replaced by its images."""
    files: list[str] = []
    for path in paths:
        files += map(str, images_in(Path(path))) if Path(path).is_dir() else [path]
    if not any(Path(file).exists() for file in files):
        raise FileNotFoundError(f"There is no file or folder {files[0]!r}.")
    return files


def predict_files(
    classifier: PromptClassifier, files: Sequence[str], classes: Sequence[str] | None, **options: Any
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    """An answer for each image, or the reason why it cannot be read."""
    views = classifier.views if classes is None and len(classifier.views) > 1 else {}

    def decode(file: str) -> tuple[str, Tensor] | UnreadableImageError:
        try:
            return file, classifier.encoder.pixels(file)
        except UnreadableImageError as error:
            return error

    for batch in classifier.encoder.batches_of(decode, files):
        yield from (result for result in batch if isinstance(result, UnreadableImageError))
        if not (opened := [result for result in batch if isinstance(result, tuple)]):
            continue
        features = classifier.encoder.encode_pixels([pixels for _, pixels in opened])
        answers = classifier.answers(features, classes or classifier.classes, **options)
        by_view = {view: classifier.answers(features, names, **options) for view, names in views.items()}
        for row, (file, _) in enumerate(opened):
            extra = {"views": {view: by_view[view][row] for view in views}} if views else {}
            yield {"image": file, **answers[row], **extra}

"""Predictions for files and folders, as `peft-empl predict` reports them."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..data.features import batches
from ..data.images import UnreadableImageError, find_images, open_image
from .classifier import PromptClassifier


def expand(paths: Sequence[str]) -> list[str]:
    """The paths in the order given, each folder replaced by its images."""
    files = []
    for path in paths:
        if not Path(path).is_dir():
            files.append(path)
        elif found := find_images(Path(path)):
            files += map(str, found)
        else:
            raise ValueError(f"The folder {path!r} holds no images.")
    if not any(Path(file).exists() for file in files):
        raise FileNotFoundError(f"There is no file or folder {files[0]!r}.")
    return files


def predict_files(
    classifier: PromptClassifier, files: Sequence[str], classes: Sequence[str] | None, **options: Any
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    """An answer for each image, or the reason why it cannot be read."""
    views = classifier.views if classes is None and len(classifier.views) > 1 else {}
    for batch in batches(files, classifier.encoder.batch_size):
        opened = []
        for file in batch:
            try:
                opened.append((file, open_image(file)))
            except UnreadableImageError as error:
                yield error
        if not opened:
            continue
        features = classifier.encoder.encode([image for _, image in opened])
        answers = _answers(classifier, features, classes or classifier.classes, options)
        by_view = {view: _answers(classifier, features, names, options) for view, names in views.items()}
        for row, (file, _) in enumerate(opened):
            extra = {"views": {view: by_view[view][row] for view in views}} if views else {}
            yield {"image": file, **answers[row], **extra}


def _answers(
    classifier: PromptClassifier, features: Tensor, names: Sequence[str], options: dict[str, Any]
) -> list[dict[str, Any]]:
    answers = []
    for row in classifier.probabilities(classifier.logits(features, names, **options)):
        present = {"labels": classifier.present_labels(row, names)} if classifier.multi_label else {}
        answers.append(
            {"label": names[int(row.argmax())], **present, "scores": dict(zip(names, row.tolist(), strict=True))}
        )
    return answers

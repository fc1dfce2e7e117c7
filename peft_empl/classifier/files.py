"""Predictions for files and folders, as `peft-empl predict` reports them."""

import os
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ..adapter.model import AdaptedModel, Classes, Scoring
from ..adapter.opening import adapter_unless_base_model, open_model
from ..backbones.encoder import NoTextTowerError
from ..data.answers import NONE_OF_THESE, UNSURE
from ..data.features import ImageEncoder
from ..data.images import UnreadableImageError, images_in
from ..heads.filter import answering
from ..writing import check_writable
from .answers import answers_of
from .classifier import PromptClassifier, model_and_encoder
from .processes import Processes
from .sorting import Folders, keeping, table_output

SECONDS_BEFORE_PROGRESS = 3


@dataclass(frozen=True)
class Request:
    """The flags of `predict`."""

    classes: Classes | None
    scoring: Scoring
    allow_none: bool
    top_k: int | None
    min_score: float | None
    output: str | os.PathLike[str] | None
    sort_into: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        if self.top_k is not None and self.top_k < 1:
            raise ValueError(f"`top_k` must be 1 or more, not {self.top_k}.")
        if self.min_score is not None and not 0 <= self.min_score <= 1:
            raise ValueError(f"`min_score` must be from 0 to 1, not {self.min_score}.")
        if self.output is not None:
            if Path(self.output).suffix.lower() != ".csv":
                raise ValueError(f"`output` is written as CSV, so {os.fspath(self.output)!r} must end in .csv.")
            table_output(self.output).check()
        if self.sort_into is not None:
            check_writable(self.sort_into)

    @property
    def is_kept(self) -> bool:
        return self.output is not None or self.sort_into is not None


def sort_images(
    classifier: PromptClassifier,
    images: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    sort_into: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    classes: Classes | None = None,
    top_k: int | None = None,
    min_score: float | None = None,
    allow_none: bool = False,
    prompt_only: bool = False,
    samples: int | None = None,
    view: str | None = None,
) -> list[dict[str, Any]]:
    """Classify files and folders as `peft-empl predict` does, and return what its `--json` prints.

        sort_images(classifier, "dump", sort_into="sorted", output="answers.csv", min_score=0.7)

    Args:
        classifier: What answers.
        images: A file or a folder, or a list of them.
        sort_into: A folder in which each image is copied into a folder for its answer.
        output: A CSV file for the answers.
        classes: As for `PromptClassifier.predict`.
        top_k: How many classes to list for each image. None: all, and one in the table.
        min_score: Below this probability the answer is "unsure".
        allow_none: Answer "none of these" for an image that is unlike all the trained classes.
        prompt_only: Ignore the class statistics.
        samples: EMPL's sampled prediction, with so many prompts.
        view: Of a product: choose among this view's classes alone.
    """
    request = Request(classes, Scoring(prompt_only, samples, view), allow_none, top_k, min_score, output, sort_into)
    paths, answers = [images] if isinstance(images, str | os.PathLike) else images, []
    for answer in predict_files(
        *model_and_encoder(classifier), expand([os.path.expanduser(path) for path in paths]), request
    ):
        if isinstance(answer, dict):
            answers.append(answer)
        else:
            warnings.warn(str(answer), stacklevel=2)
    return answers


def open_for(request: Request, source: str, *options: Any) -> tuple[AdaptedModel, ImageEncoder]:
    """As `open_model`, but without the text tower if the cache holds every text feature that the request needs."""
    if (adapter := adapter_unless_base_model(source)) is not None:
        with suppress(NoTextTowerError):
            model, encoder = open_model(adapter, *options, text_layers=False)  # type: ignore[misc]
            _heads(model, request)
            return model, encoder
    return open_model(adapter or source, *options)


def expand(paths: Sequence[str]) -> list[str]:
    """The paths in the order given, each folder replaced by its images."""
    files: list[str] = []
    for path in paths:
        files += map(str, images_in(Path(path))) if Path(path).is_dir() else [path]
    if files and not any(Path(file).exists() for file in files):
        raise FileNotFoundError(f"There is no file or folder {files[0]!r}.")
    return files


def predict_files(
    model: AdaptedModel,
    encoder: ImageEncoder,
    files: Sequence[str],
    request: Request,
    processes: Processes | None = None,
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    """An answer for each image, or the reason why it cannot be read. The table and the folders fill on the way.

    Of several processes, the first alone gets the answers and keeps them.
    """
    head, by_view = _heads(model, request)
    names, views = head.names, {view: one.names for view, one in by_view.items()}
    special = [
        *([UNSURE] if request.min_score else []),
        *([NONE_OF_THESE] if (request.allow_none or head.answers_none) and request.is_kept else []),
    ]
    if clash := [name for name in names if name in special]:
        raise ValueError(f"A class is named {clash[0]!r}, which is also the answer for a doubtful image; rename it.")
    if processes and not processes.is_first:
        deque(_answers(model, encoder, files, request, processes), maxlen=0)
        return
    folders = None if request.sort_into is None else Folders(request.sort_into, names, views)
    if folders and len(unsorted := [file for file in files if not folders.holds(file)]) < len(files):
        warnings.warn(f"Passed over {len(files) - len(unsorted)} images that are in the sorted folders.", stacklevel=2)
        files = unsorted
    with keeping(
        request.output, folders, min(request.top_k or 1, len(names)), model.adapter.multi_label, views
    ) as keep:
        answers = _answers(model, encoder, files, request, processes)
        for answer in tqdm(answers, "Predicting", len(files), leave=False, unit="image", delay=SECONDS_BEFORE_PROGRESS):
            if isinstance(answer, dict):
                keep(answer)
            yield answer


def _heads(model: AdaptedModel, request: Request) -> tuple[Any, dict[str, Any]]:
    """The head that answers, and for a product each view's."""
    scoring = request.scoring
    is_product = request.classes is None and not scoring.view and len(model.adapter.views) > 1
    views = {view: model.head_for(None, replace(scoring, view=view)) for view in model.adapter.views if is_product}
    return answering(model.head_for(request.classes, scoring)), views


def _answers(
    model: AdaptedModel, encoder: ImageEncoder, files: Sequence[str], request: Request, processes: Processes | None
) -> Iterator[dict[str, Any] | UnreadableImageError]:
    (head, views), options = _heads(model, request), (request.allow_none, request.top_k, request.min_score)

    def answer_each(some: Sequence[str]) -> Iterator[dict[str, Any] | UnreadableImageError]:
        for batch in encoder.batches(some):
            yield from batch.errors.values()
            if batch.rows:
                by_view = {view: answers_of(model, one, batch.features, *options) for view, one in views.items()}
                for place, answer in enumerate(answers_of(model, head, batch.features, *options)):
                    extra = {"views": {view: by_view[view][place] for view in views}} if views else {}
                    yield {"image": some[batch.rows[place]], **answer, **extra}

    return processes.share_out(answer_each, files) if processes else answer_each(files)

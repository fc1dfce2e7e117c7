"""Predictions for files and folders, as `peft-empl predict` reports them."""

import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from ..adapter.model import AdaptedModel, Classes, Scoring
from ..adapter.opening import adapter_unless_base_model, open_model
from ..backbones.encoder import NoTextTowerError
from ..backbones.loading import pick_device
from ..data.answers import NONE_OF_THESE, UNSURE
from ..data.features import ImageEncoder
from ..data.images import UnreadableImageError, images_in
from ..writing import AnyPath
from .answers import Answer, Answerer
from .classifier import PromptClassifier, model_and_encoder
from .sorting import AnswerTable, Folders

SECONDS_BEFORE_PROGRESS = 3
#: For each process. They wait for each other after so many, which keeps the answers in order as they come.
FILES_A_ROUND = 256

#: A file's answer, or the reason why it cannot be read.
Outcome = Answer | UnreadableImageError


class Processes:
    def __init__(self, device: str | None) -> None:
        """Each process takes a GPU of its own, so this comes before the model is loaded."""
        self.state = PartialState(cpu=pick_device(device).type == "cpu")

    @property
    def is_first(self) -> bool:
        return self.state.is_main_process

    def share_out(self, work: Callable[[Sequence[str]], Iterable[Outcome]], files: Sequence[str]) -> Iterator[Outcome]:
        """What `work(files)` would give, on every process."""
        count, index = self.state.num_processes, self.state.process_index
        # The first process's list counts: another may have listed a folder that was already being sorted into.
        files = gather_object([files if self.is_first else None])[0]
        for start in range(0, len(files), count * FILES_A_ROUND):
            some = files[start : start + count * FILES_A_ROUND]
            own = some[len(some) * index // count : len(some) * (index + 1) // count]
            yield from chain.from_iterable(gather_object([list(work(own))]))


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
    overwrite: bool = False,
) -> list[Answer]:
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
        overwrite: Replace `output` even if it has been edited, or is not ours.
    """
    table = None if output is None else AnswerTable(output, overwrite)
    model, encoder = model_and_encoder(classifier)
    answerer = Answerer(model, classes, Scoring(prompt_only, samples, view), allow_none, top_k, min_score)
    paths = [images] if isinstance(images, str | os.PathLike) else images
    files = expand([os.path.expanduser(path) for path in paths])
    answers = []
    for answer in predict_files(answerer, encoder, files, table, sort_into):
        if isinstance(answer, dict):
            answers.append(answer)
        else:
            warnings.warn(str(answer), stacklevel=2)
    return answers


def open_for(
    source: str, classes: Classes | None, scoring: Scoring, *options: Any
) -> tuple[AdaptedModel, ImageEncoder]:
    """As `open_model`, but without the text tower if the cache holds every text feature that these classes need."""
    if (adapter := adapter_unless_base_model(source)) is not None:
        with suppress(NoTextTowerError):
            model, encoder = open_model(adapter, *options, text_layers=False)  # type: ignore[misc]
            Answerer(model, classes, scoring)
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
    answerer: Answerer,
    encoder: ImageEncoder,
    files: Sequence[str],
    table: AnswerTable | None,
    sort_into: AnyPath | None,
    processes: Processes | None = None,
) -> Iterator[Outcome]:
    """The folders fill on the way, and the table is written at the end.

    Of several processes, the first alone gets the answers and keeps them.
    """
    names = answerer.head.names if answerer.head else []
    special = [UNSURE] if answerer.min_score else []
    if (answerer.allow_none or (answerer.head and answerer.head.answers_none)) and (table or sort_into):
        special.append(NONE_OF_THESE)
    if clash := [name for name in names if name in special]:
        raise ValueError(f"A class is named {clash[0]!r}, which is also the answer for a doubtful image; rename it.")

    def answer_each(some: Sequence[str]) -> Iterator[Outcome]:
        for batch in encoder.batches(some):
            yield from batch.errors.values()
            if batch.rows:
                found = answerer(batch.features)
                yield from ({"image": some[row], **answer} for row, answer in zip(batch.rows, found, strict=True))

    if processes and not processes.is_first:
        deque(processes.share_out(answer_each, files), maxlen=0)
        return
    levels = [head.names for head in answerer.views.values()] or [names]
    folders = None if sort_into is None else Folders(sort_into, levels)
    files = folders.without_copies(files) if folders else files
    answers = processes.share_out(answer_each, files) if processes else answer_each(files)
    with folders.filling() if folders else nullcontext():
        for answer in tqdm(answers, "Predicting", len(files), leave=False, unit="image", delay=SECONDS_BEFORE_PROGRESS):
            if table and isinstance(answer, dict):
                table.add_answer(answer, answerer.top_k or 1)
            if folders and isinstance(answer, dict):
                folders.add(answer)
            yield answer
    if table and table.has_answers:
        table.save()
    elif table:
        warnings.warn(f"There are no answers, so {table.name!r} is not written.", stacklevel=2)

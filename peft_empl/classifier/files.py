"""Predictions for files and folders, as `peft-empl predict` reports them."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from accelerate import PartialState
from accelerate.utils import gather_object
from tqdm.auto import tqdm

from ..adapter.model import AdaptedModel, Classes, Scoring
from ..adapter.opening import adapter_unless_base_model, open_model
from ..backbones.encoder import NoTextTowerError
from ..backbones.loading import pick_device
from ..data.features import ImageEncoder
from ..data.images import images_in
from ..messages import warn
from ..writing import AnyPath
from .answers import Answer, Answerer
from .classifier import PromptClassifier, model_and_encoder
from .sorting import AnswerTable, Folders

SECONDS_BEFORE_PROGRESS = 3
#: For each process. They wait for each other after so many, which keeps the answers in order as they come.
FILES_A_ROUND = 256

Item = TypeVar("Item")


class Processes:
    """Those of a launcher such as `torchrun`, or else this one alone."""

    index, count = 0, 1

    def join(self, device: str | None) -> "Processes":
        """Each process takes a GPU of its own, so this comes before the model is loaded."""
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ:
            state = PartialState(cpu=pick_device(device).type == "cpu")
            self.index, self.count = state.process_index, state.num_processes
        return self

    def of_first(self, item: Item) -> Item:
        return next(self.gathered(iter([] if self.index else [item])))

    def gathered(self, own: Iterator[Item]) -> Iterator[Item]:
        """One item of each process in turn, until none has any left."""
        while items := (gather_object if self.count > 1 else list)(list(islice(own, 1))):
            yield from items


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
        output: A CSV or parquet file for the answers.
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
    answerer.check_names(bool(table or sort_into))
    answers = []
    for answer in predict_files(answerer, encoder, files, table, sort_into, Processes()):
        if "error" in answer:
            warn(answer["error"])
        else:
            answers.append(answer)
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
    team: Processes,
) -> Iterator[Answer]:
    """The folders fill on the way, and the table is written at the end.

    Of several processes, the first alone gets the answers and keeps them.
    """
    levels = [head.names for head in answerer.views.values()] or [answerer.names]
    folders = None if sort_into is None or team.index else Folders(sort_into, levels)
    # The first process's list counts: another may have listed a folder that was already being sorted into.
    files = team.of_first(folders.without_copies(files) if folders else files)
    found = answerer.each(encoder, files)
    if team.count > 1:
        size = min(FILES_A_ROUND, len(files) // team.count + 1)
        starts = range(team.index * size, len(files), team.count * size)
        own = (list(answerer.each(encoder, files[start : start + size])) for start in starts)
        found = chain.from_iterable(team.gathered(own))
    if team.index:
        deque(found, maxlen=0)
        return
    kept = []
    answers = ({"image": file, **answer} for file, answer in zip(files, found, strict=True))
    with folders.filling() if folders else nullcontext():
        for answer in tqdm(answers, "Predicting", len(files), leave=False, unit="image", delay=SECONDS_BEFORE_PROGRESS):
            if table and "error" not in answer:
                kept.append(answer)
            if folders and "error" not in answer:
                folders.add(answer)
            yield answer
    if table and kept:
        given = pa.table({"image": [answer["image"].encode(errors="backslashreplace").decode() for answer in kept]})
        table.lay_out(kept[0], answerer.top_k)
        table.save([(given, kept)], given.schema)
    elif table:
        warn(f"There are no answers, so {table.name!r} is not written.")

"""Ranking a pile by a text and by examples: the steps behind `peft-empl search`."""

import csv
import io
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel
from ..data.features import ImageEncoder
from ..data.images import ImageSource, UnreadableImageError, each_image
from ..data.pile import list_pile, read_pile
from ..heads.retrieval import Retrieval
from ..messages import as_cell, counted
from ..numerics import first_occurrences, unit
from ..outputs import Output
from ..writing import AnyPath, check_writable
from .sorting import OneFolder

#: `{"image": ..., "score": ...}`
Match = dict[str, Any]


@dataclass(frozen=True)
class Query:
    text: str | None
    like: Sequence[ImageSource]
    unlike: Sequence[ImageSource]
    top_k: int | None

    @classmethod
    def of(cls, text: str | None, like: Any, unlike: Any, top_k: int | None) -> "Query":
        """`like` and `unlike` are None, or anything that `each_image` takes."""
        if text is not None and not isinstance(text, str):
            raise TypeError(f"`text` must be one string, not {text!r:.60}.")
        if text is not None and not text.strip():
            raise ValueError("`text` is empty.")
        if top_k is not None and top_k < 1:
            raise ValueError(f"`top_k` must be 1 or more, not {top_k}.")
        like, unlike = ([] if images is None else list(each_image(images)) for images in (like, unlike))
        if text is None and not like and not unlike:
            raise ValueError("Say what to search for: give `text`, `like` or `unlike`.")
        return cls(text, like, unlike, top_k)


def search_pile(
    model: AdaptedModel, encoder: ImageEncoder, files: dict[str, str], query: Query
) -> tuple[list[Match], list[UnreadableImageError]]:
    """The matches, best first, and why each other file cannot be read. `files` comes from `list_pile`."""
    # A bad query stops us before the pile is encoded.
    text = None if query.text is None else _text_feature(model, query.text)
    like, unlike = _examples(encoder, query)
    pile = read_pile(encoder, files)
    if not pile.files:
        return [], pile.errors
    with torch.autocast("cpu", enabled=False):
        rows, scores = Retrieval(pile.features, encoder.layers, model.backbone.feature_size).ranking(text, like, unlike)
    best = zip(rows[: query.top_k].tolist(), scores[: query.top_k].tolist(), strict=True)
    return [{"image": pile.files[row], "score": score} for row, score in best], pile.errors


def _text_feature(model: AdaptedModel, text: str) -> Tensor:
    names, view = model.described(model.class_names([text]), None)
    return unit(model.tuned_features(names, model.context(view)))[0].detach().cpu().float()


def _examples(encoder: ImageEncoder, query: Query) -> tuple[Tensor | None, Tensor | None]:
    """The raw features of the examples and of the counter-examples, each image once."""
    if not (images := [*query.like, *query.unlike]):
        return None, None
    encoded, is_like = encoder.encode_cached(images), torch.arange(len(images)) < len(query.like)
    like, unlike = encoded.select(is_like), encoded.select(~is_like)
    if torch.isin(like.ids, unlike.ids).any():
        raise ValueError("The same image is given in both `like` and `unlike`.")
    return like.features[first_occurrences(like.ids)], unlike.features[first_occurrences(unlike.ids)]


class Destination:
    """Where the command keeps its matches. Both places are checked at once, before the work."""

    def __init__(self, output: AnyPath | None, copy_into: AnyPath | None) -> None:
        self.table = None if output is None else Output(output, "a table of matches", _is_table_of_matches)
        self.folder = None if copy_into is None else OneFolder(copy_into)
        if self.table:
            if Path(self.table.name).suffix.lower() != ".csv":
                raise ValueError(f"`output` is written as CSV, so {os.fspath(self.table.name)!r} must end in .csv.")
            self.table.check()
        if copy_into is not None:
            check_writable(copy_into)

    def files_to_search(self, paths: Sequence[str]) -> dict[str, str]:
        """As `list_pile`, less the copies of an earlier search."""
        files, folder = list_pile(paths), self.folder
        if folder is None:
            return files
        if not (others := {file: group for file, group in files.items() if not folder.holds(file)}):
            raise ValueError("All these images are in the folder of `copy_into` already; name another.")
        if copies := len(files) - len(others):
            warnings.warn(f"Passed over {counted(copies, 'image')} in the folder of `copy_into`.", stacklevel=2)
        return others

    def keep(self, matches: Sequence[Match]) -> None:
        if self.table and matches:
            text = io.StringIO()
            csv.writer(text).writerows(
                [("image", "score"), *((as_cell(match["image"]), f"{match['score']:.4f}") for match in matches)]
            )
            # The byte order mark tells a spreadsheet that this is UTF-8.
            self.table.write(text.getvalue().encode("utf-8-sig", "backslashreplace"))
        if self.folder:
            with self.folder.filling():
                for match in matches:
                    self.folder.add(match)


def _is_table_of_matches(content: bytes) -> bool:
    """Whether it has our header, and our score in every row."""
    with suppress(UnicodeDecodeError, csv.Error):
        header, *rows = csv.reader(io.StringIO(content.decode(), newline=""))
        return header == ["\ufeffimage", "score"] and all(
            len(row) == 2 and re.fullmatch(r"-?\d+\.\d{4}", row[1]) for row in rows
        )
    return False

"""What a person decided about each row, as the review page writes it into the table."""

import re
from collections.abc import Iterable, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote

from datasets import Dataset
from torch import Tensor

from ..messages import counted, warn
from .columns import REVIEW_COLUMN, MissingDataError, image_column_of, plain, review_column_of, undecoded
from .features import id_of
from .images import ImageSource, UnreadableImageError, content_key

WORD = re.compile(r"dropped(?::\s*(?P<id>[0-9a-f]{15}))?|confirmed(?::\s*(?P<column>.+))?|duplicate", re.IGNORECASE)


@dataclass(frozen=True)
class Decision:
    is_dropped: bool = False
    #: A dropped image's id, by which its copies are known even after its file is deleted.
    image_id: int | None = None
    is_kept_duplicate: bool = False
    #: The columns whose label is right. An empty name stands for all.
    confirmed: frozenset[str] = frozenset()

    @classmethod
    def of(cls, cell: str) -> "Decision":
        image_id, verbs, confirmed = None, set(), set()
        for word in filter(None, map(str.strip, cell.split(";"))):
            if not (match := WORD.fullmatch(word)):
                raise ValueError(
                    f"The column {REVIEW_COLUMN!r} holds {word!r}; it takes `dropped`, `duplicate` and "
                    "`confirmed:COLUMN`, with `;` between them."
                )
            verbs.add(verb := word.partition(":")[0].lower())
            image_id = id_of(match["id"]) if match["id"] else image_id
            if verb == "confirmed":
                confirmed.add(unquote(match["column"] or ""))
        return cls("dropped" in verbs, image_id, "duplicate" in verbs, frozenset(confirmed))

    def confirms(self, column: str) -> bool:
        return not {"", plain(column)}.isdisjoint(map(plain, self.confirmed))


def read_decisions(rows: Dataset) -> dict[int, Decision]:
    """By row, for the rows that have any."""
    column = review_column_of(rows)
    return {row: Decision.of(str(cell)) for row, cell in enumerate(rows[column] if column else []) if cell}


def without_dropped(rows: Dataset, decisions: Mapping[int, Decision]) -> tuple[Dataset, list[int]]:
    """The other rows, and their places among all."""
    places = [row for row in range(len(rows)) if row not in decisions or not decisions[row].is_dropped]
    if len(places) == len(rows):
        return rows, places
    if not places:
        raise MissingDataError(f"Every row is dropped in the column {REVIEW_COLUMN!r}.")
    return rows.select(places, keep_in_memory=True), places


def ids_of_dropped(rows: Dataset, image_column: str | None) -> frozenset[int]:
    dropped = {row: decision.image_id for row, decision in read_decisions(rows).items() if decision.is_dropped}
    if not dropped:
        return frozenset()
    column = image_column_of(rows, image_column)
    images = undecoded(rows, column)[column]
    return frozenset(filter(None, (image_id or readable_id(images[row]) for row, image_id in dropped.items())))


def readable_id(image: ImageSource) -> int | None:
    """The id that its features would have, or None if its file is gone."""
    with suppress(UnreadableImageError):
        return id_of(content_key(image))
    return None


def warn_of_counted(dropped: Set[int], given: Tensor, counted_ids: Iterable[Tensor]) -> None:
    """For an adapter that has counted images which the data now drops. A copy that is still `given` is no fault."""
    if still := dropped and {one for ids in counted_ids for one in ids.tolist()} & (dropped - set(given.tolist())):
        warn(
            f"The adapter still counts {counted(len(still), 'image')} that the table drops. To be rid of them, train "
            "a new adapter on the table, without `--from`."
        )

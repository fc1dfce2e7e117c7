"""Predictions for the rows of a dataset, in bounded memory."""

import json
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
from datasets.fingerprint import Hasher
from tqdm.auto import tqdm

from ..data.features import ImageEncoder
from ..data.files import scratch_folder
from ..data.images import path_of
from ..data.streams import Stream
from ..writing import locked, replacing
from .answers import Answer, Answerer
from .files import Processes
from .sorting import AnswerTable

#: Until the table is written, this column holds each row's answer as JSON.
ANSWER = "empl_answer"
#: A chunk's place in the stream, its file's name, and its answered rows unless an earlier run has kept them.
Part = tuple[tuple[int, int], str, pa.Table | None]


def predict_rows(
    answerer: Answerer, encoder: ImageEncoder, stream: Stream, table: AnswerTable | None, resume: bool, team: Processes
) -> Iterator[Answer]:
    """Each chunk waits in a file beside the table. The first process alone keeps them, and gets the answers."""
    folder = table.path.with_name(f".{table.path.name}.parts") if table else scratch_folder()
    done = team.of_first({path.name for path in folder.glob("*") if resume})
    # A part is named after all that its answers depend on, so that a run never goes on from another's.
    run = team.of_first(Hasher.hash([answerer.request, encoder.cache().folder.name, stream.column, stream.root]))

    def own_parts() -> Iterator[Part]:
        for place, rows, images in stream.chunks(team.index, team.count):
            if (name := Hasher.hash([run, rows.to_pydict()])) in done:
                yield place, name, None
                continue
            answers = zip(rows[stream.column].to_pylist(), answerer.each(encoder, iter(images)), strict=True)
            texts = [json.dumps({"image": path_of(cell), **answer}) for cell, answer in answers]
            yield place, name, rows.append_column(ANSWER, [texts])

    parts = team.gathered(own_parts())
    if team.index:
        deque(parts, maxlen=0)
    elif table is None and team.count == 1:
        yield from _answers(rows for *_, rows in parts)
    else:
        with locked(folder):
            files = _kept(parts, folder)
            yield from _answers(pq.ParquetFile(file).read([ANSWER]) for file in files)
            if table:
                table.lay_out(answerer(torch.ones(1, encoder.size))[0], answerer.top_k)
                pieces = ((rows.drop_columns(ANSWER), _answers([rows])) for rows in map(pq.read_table, files))
                table.save(pieces, stream.schema_beside(table.schema.names))
            shutil.rmtree(folder, ignore_errors=True)


def _kept(parts: Iterable[Part], folder: Path) -> list[Path]:
    """Their files, in the order of the stream."""
    files = {}
    for place, name, rows in tqdm(parts, "Predicting", leave=False, unit="chunk", delay=3):
        files[place] = folder / name
        if rows is not None:
            with replacing(files[place]) as file:
                pq.write_table(rows, file)
    return [files[place] for place in sorted(files)]


def _answers(chunks: Iterable[pa.Table]) -> Iterator[Answer]:
    for row, text in enumerate(text for rows in chunks for text in rows[ANSWER].to_pylist()):
        yield {"row": row, **json.loads(text)}

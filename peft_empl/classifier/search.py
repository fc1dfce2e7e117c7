"""Ranking a pile by a text and by examples: the steps behind `peft-empl search`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapter.model import AdaptedModel
from ..data.features import ImageEncoder
from ..data.images import UnreadableImageError, each_image
from ..data.pile import read_pile
from ..heads.retrieval import Retrieval
from ..messages import as_cell
from ..numerics import first_occurrences, unit
from ..outputs import TableOutput
from .answers import check_top_k
from .sorting import Folders

#: `{"image": ..., "score": ...}`
Match = dict[str, Any]


def search_pile(
    model: AdaptedModel,
    encoder: ImageEncoder,
    files: dict[str, str],
    text: str | None,
    like: object,
    unlike: object,
    top_k: int | None,
) -> tuple[list[Match], list[UnreadableImageError]]:
    """The matches, best first, and why each other file cannot be read. `files` comes from `list_pile`."""
    check_top_k(top_k)
    query = (None if text is None else _text_feature(model, text), *_examples(encoder, like, unlike))
    if all(features is None for features in query):
        raise ValueError("Say what to search for: give `text`, `like` or `unlike`.")
    pile = read_pile(encoder, files)
    if not pile.files:
        return [], pile.errors
    with torch.autocast("cpu", enabled=False):
        rows, scores = Retrieval(pile.features, encoder.layers, model.backbone.feature_size).ranking(*query)
    best = zip(rows[:top_k].tolist(), scores[:top_k].tolist(), strict=True)
    return [{"image": pile.files[row], "score": score} for row, score in best], pile.errors


def _text_feature(model: AdaptedModel, text: str) -> Tensor:
    if not isinstance(text, str):
        raise TypeError(f"`text` must be one string, not {text!r:.60}.")
    if not text.strip():
        raise ValueError("`text` is empty.")
    names, view = model.described(model.class_names([text]), None)
    return unit(model.tuned_features(names, model.context(view)))[0].detach().cpu().float()


def _examples(encoder: ImageEncoder, like: object, unlike: object) -> tuple[Tensor | None, Tensor | None]:
    """The raw features of the examples and of the counter-examples, each image once."""
    good, bad = ([] if images is None else list(each_image(images)) for images in (like, unlike))
    if not good and not bad:
        return None, None
    encoded = encoder.encode_cached(good + bad)
    is_good = torch.arange(len(good + bad)) < len(good)
    liked, unliked = encoded.select(is_good), encoded.select(~is_good)
    if torch.isin(liked.ids, unliked.ids).any():
        raise ValueError("The same image is given in both `like` and `unlike`.")
    return liked.features[first_occurrences(liked.ids)], unliked.features[first_occurrences(unliked.ids)]


def keep_matches(matches: Sequence[Match], table: TableOutput | None, folder: Folders | None) -> None:
    if table:
        rows = ([as_cell(match["image"]), f"{match['score']:.4f}"] for match in matches)
        table.write_csv(["image", "score"], rows)
    if folder:
        with folder.filling():
            for match in matches:
                folder.add(match)

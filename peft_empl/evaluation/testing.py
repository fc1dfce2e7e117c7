"""A classifier on a dataset's held-out rows: the steps behind `peft-empl evaluate`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from ..adapter.model import AdaptedModel, Scoring
from ..adapter.storage.card import Result
from ..adapter.views import pair_name
from ..data.columns import plain
from ..data.features import FeatureSet, ImageEncoder
from ..data.labelled import LabelledImages
from ..data.sources import read_test_rows
from ..data.splits import ReadOptions, load_splits
from ..data.words import NONE_OF_THESE
from ..heads.classes import as_filter
from ..heads.tasks import task_of
from ..messages import some, warn
from .metrics import promise
from .report import ClassScores, Scores, among_all_classes, score, unseen_rows, with_copies_grouped


class Test:
    """Reads and checks the rows. `run` encodes and scores them."""

    def __init__(
        self,
        model: AdaptedModel,
        encoder: ImageEncoder,
        dataset: str,
        reading: ReadOptions,
        split: str | None,
        classes: Sequence[str] | None,
        scoring: Scoring,
    ) -> None:
        self.model, self.encoder, self.scoring = model, encoder, scoring
        self.has_choice = bool(classes)
        reading = replace(reading, as_tags=model.adapter.multi_label)
        splits = load_splits(dataset, reading)
        columns = {plain(name) for rows in splits.values() for name in rows.column_names}
        views = list(model.adapter.views)
        in_columns = reading.label_column is None and len(views) > 1 and {plain(view) for view in views} <= columns

        def rows_of(column: str | None) -> tuple[str, LabelledImages]:
            return read_test_rows(splits, replace(reading, label_column=column), split)

        #: For a product whose views are all columns of the data.
        self.by_view = {view: rows_of(view)[1] for view in views if in_columns and scoring.view is None}
        self.split, rows = rows_of((scoring.view or views[0]) if in_columns else reading.label_column)
        rows = self._as_pairs(rows) if self.by_view else rows
        self.rows = _among(rows, classes) if classes else rows
        model.class_names(self.rows.classes)  # a bad name stops us before encoding
        if self.split == "train" and not split and model.adapter.recipes.keys() < {*views} and model.adapter.classes:
            warn("The data has no test split. If the adapter trained on it, this is training accuracy.")

    def run(
        self,
        list_mistakes: bool = False,
        max_error: float | None = None,
        against: tuple[AdaptedModel, ImageEncoder] | None = None,
    ) -> tuple[dict[str, Any], list[Result]]:
        model, other = self.model, against[0] if against else self.model
        if other.adapter.task is not model.adapter.task or self._is_filter(other) != self._is_filter(model):
            raise ValueError("`--against` needs two adapters of one kind: of classes, of tags or filters.")
        if max_error is not None:
            task_of(self.rows.labels).check_one_label("`--max_error` needs one label an image.")
            if self._is_filter(model):
                raise ValueError('`--max_error` needs two classes or more: no score holds a filter\'s "none" back.')
            if not 0 < max_error < 1:
                raise ValueError(f"`--max_error` must be a share between 0 and 1, such as 0.05, not {max_error}.")
        rows, data = self.rows, self.rows.encode(self.encoder)
        seen = torch.isin(data.ids, torch.cat([model.adapter.image_ids, other.adapter.image_ids]))
        if (self.split != "train" or max_error or against) and seen.all():
            raise ValueError(f"Every image of the split {self.split!r} is a training image, so it is no test.")
        if (unseen := unseen_rows(seen)).any():
            rows, data = rows.select(unseen), data.select(unseen)
        data = with_copies_grouped(model, data)
        scores = self._scores(model, data)
        figures = {"split": self.split, **scores.figures()}

        for view, of_view in self.by_view.items():
            labels = of_view.labels[torch.isin(of_view.positions, rows.positions)]
            alone = among_all_classes(model, replace(data, labels=labels, classes=of_view.classes), view)
            figures.setdefault("views", {})[view] = score(model, alone, **vars(self.scoring) | {"view": view}).figures()
        if list_mistakes:
            figures["mistakes"] = [
                {"image": rows.name_of(row), "label": rows.label_of(row), "predicted": answer}
                for row, (answer, right) in enumerate(zip(scores.answers(), scores.right(), strict=True))
                if not right
            ]
        if max_error is not None:
            assert isinstance(scores, ClassScores)
            if not self.has_choice and len(scores.data.classes) != len(model.labels(self.scoring.view)):
                warn("`min_score` holds where `predict` has the data's classes as `--classes`.")
            figures |= promise(scores.best_scores(), ~scores.right(), data.groups.numpy(), max_error)
        if against:
            before = self._scores(other, replace(data, features=rows.encode(against[1]).features))
            figures["against"] = _comparison(rows, before, scores)
        return figures, scores.results("", self.split)

    def _is_filter(self, model: AdaptedModel) -> bool:
        classes = len(model.labels(self.scoring.view))
        return not self.has_choice and 0 < classes < task_of(self.rows.labels).fewest_classes

    def _scores(self, model: AdaptedModel, data: FeatureSet) -> Scores:
        if self._is_filter(model) and (of_filter := _filter_scores(model, data, self.scoring)):
            return of_filter
        among = data if self.has_choice else among_all_classes(model, data, self.scoring.view)
        return score(model, among, **vars(self.scoring))

    def _as_pairs(self, rows: LabelledImages) -> LabelledImages:
        """The rows that have a label in every view, labelled with their pair."""
        for of_view in self.by_view.values():
            task_of(of_view.labels).check_one_label("The views of a product need one label an image.")
            rows = rows.select(torch.isin(rows.positions, of_view.positions))
        labels = torch.stack(
            [one.labels[torch.isin(one.positions, rows.positions)] for one in self.by_view.values()], 1
        )
        pairs, places = labels.unique(dim=0, return_inverse=True)
        names = [
            pair_name(
                self.model.adapter,
                {view: one.classes[index] for (view, one), index in zip(self.by_view.items(), pair, strict=True)},
            )
            for pair in pairs.tolist()
        ]
        columns = (rows.columns[0], *(one.columns[1] for one in self.by_view.values()))
        return replace(rows, classes=names, labels=places, columns=columns)


def _comparison(rows: LabelledImages, before: Scores, after: Scores) -> dict[str, Any]:
    gain, *interval = after.gain_over(before)
    changed = [
        {"image": rows.name_of(row), "label": rows.label_of(row), "before": old, "after": new}
        for row, (old, new) in enumerate(zip(before.answers(), after.answers(), strict=True))
        if old != new
    ]
    return {"gain": gain, "interval": interval, "changed": changed}


def _among(rows: LabelledImages, classes: Sequence[str]) -> LabelledImages:
    places = rows.find(classes)
    if all(place is None for place in places):
        raise ValueError(f"The class {classes[0]!r} is not in the data, which has {some(rows.classes, 20)}.")
    if rivals := [name for name, place in zip(classes, places, strict=True) if place is None]:
        warn(f"The data has no image of {some(rivals)}, which only compete.")
    names = [name if place is None else rows.classes[place] for name, place in zip(classes, places, strict=True)]
    return rows.keep(names, allow_new=True)


def _filter_scores(model: AdaptedModel, data: FeatureSet, scoring: Scoring) -> ClassScores | None:
    """A filter's class against all the others as one. None for any other adapter, or if the data lacks that class."""
    head = as_filter(model.head_for(None, replace(scoring, pooled_only=model.has_pooled_only(data.features))))
    own = model.adapter.views[scoring.view or min(model.adapter.views)].find(model.class_names(data.classes))
    if head is None or 0 not in own:
        return None
    is_other = data.labels != own.index(0)
    if is_other.all() or not is_other.any():
        raise ValueError(
            f"Testing a filter needs new images of {head.names[0]!r} and of others; the data lacks one kind."
        )

    # The base model has no threshold, so it is given the one at which it keeps as many images as the class has.
    by_name = model.zero_shot_logits(data.features, head.names, scoring.view)
    threshold = by_name[:, 0].topk(int((~is_other).sum()) + 1).values[-2:].mean()
    logits = (F.pad(log_odds, (0, 1)) for log_odds in (model.run(head, data.features), by_name - threshold))
    return ClassScores(replace(data, labels=is_other.to(torch.long), classes=[*head.names, NONE_OF_THESE]), *logits)

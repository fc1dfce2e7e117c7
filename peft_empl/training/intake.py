"""What training does before its first step and after its last."""

import warnings
from dataclasses import replace

import numpy as np
import torch
from sklearn.metrics import precision_recall_curve

from ..adapter.learning import Intake, add_classes, add_images, drop_statistics
from ..adapter.model import Adapter
from ..adapter.naming import class_names
from ..adapter.prediction import check_distinct
from ..adapter.unseen import sampling_names
from ..classifier import PromptClassifier
from ..data.features import FeatureSet
from ..prompts.names import are_codes

THRESHOLD_IMAGES = 4096


def check_names(adapter: Adapter, labels: list[str], multi_label: bool, with_statistics: bool) -> None:
    """Before any image is encoded."""
    if len(labels) < 2:
        raise ValueError(f"Training needs two classes or more; the data has only {labels[0]!r}.")
    state, names = adapter.state, class_names(adapter, labels)
    if multi_label != state.multi_label and any(
        part.classes for part in state.parts if part.view != state.settings.view
    ):
        kinds = ("several labels", "one label") if multi_label else ("one label", "several labels")
        raise ValueError(
            f"The data has {kinds[0]} an image, but the adapter's other views have {kinds[1]}. Train it apart."
        )
    if with_statistics:
        adapter.check_fresh()
    else:
        check_distinct(names, [False] * len(names))
    if are_codes(names):
        warnings.warn(
            f"Labels such as {labels[0]!r} mean nothing to the model. Name the classes in words (rename the "
            "folders, or add a column of names) to gain from what it knows.",
            stacklevel=2,
        )


def take_in(adapter: Adapter, data: FeatureSet, left_out: list[str], with_statistics: bool) -> Intake | None:
    """Record the classes, and the images in the statistics. `left_out` are names that EMPL must not draw."""
    state, names, view = adapter.state, class_names(adapter, data.classes), adapter.settings.view
    settings = replace(state.settings, excluded_words=list(dict.fromkeys(state.settings.excluded_words + left_out)))
    threshold = state.label_threshold if data.multi_label else None
    adapter.store(replace(state, settings=settings, multi_label=data.multi_label, label_threshold=threshold))
    adapter.store(replace(adapter.state, sampling_ids=sampling_names(adapter, [name.token_ids for name in names])))
    if with_statistics:
        return add_images(adapter, view, names, data.features, data.labels, data.ids)
    if view in state.recipes:
        warnings.warn(f"This run keeps no class statistics, so those that {view!r} had are dropped.", stacklevel=2)
    drop_statistics(adapter, view)
    add_classes(adapter, view, names)
    return None


def fit_label_threshold(classifier: PromptClassifier, data: FeatureSet) -> None:
    """The logit above which a label counts as present: the one with the best F1 on the training images."""
    some = data.select(torch.arange(0, len(data), -(-len(data) // THRESHOLD_IMAGES)))
    logits, adapter = classifier.logits(some.features, data.classes), classifier.adapter
    precision, recall, thresholds = precision_recall_curve(some.labels.flatten(), logits.flatten())
    best = np.argmax((precision * recall / np.maximum(precision + recall, 1e-12))[:-1])
    adapter.store(replace(adapter.state, label_threshold=float(thresholds[max(best - 1, 0) : best + 1].mean())))

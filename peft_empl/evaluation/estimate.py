"""How good a classifier is, told from its training images alone: each is scored as if it had been left out."""

import warnings
from typing import Any

from ..adapter.card import Result
from ..adapter.learning import fit_on
from ..adapter.naming import class_names
from ..classifier import PromptClassifier
from ..data.features import FeatureSet
from ..heads.fitting import Fit
from ..messages import some
from .intervals import wilson


def left_out_fit(classifier: PromptClassifier, data: FeatureSet, **options: Any) -> Fit:
    """Of the class statistics and the frozen text. A tuned prompt has seen these images, so it has no part."""
    return fit_on(
        classifier.adapter, class_names(classifier.adapter, data.classes), data.features, data.labels, **options
    )


def estimate(classifier: PromptClassifier, data: FeatureSet, fit: Fit, dataset: str) -> Result | None:
    """None where no class has two unlike images. Near copies count once toward the interval."""
    if not fit.has_peers.any():
        return None
    if alone := [data.classes[label] for label in data.labels[fit.rows[~fit.has_peers]].unique()]:
        warnings.warn(f"The estimate lacks classes with one image, or near copies of one: {some(alone)}.", stacklevel=2)
    judged, independent = data.select(fit.rows[fit.has_peers]), len(fit.groups[fit.has_peers].unique())
    figure, zero_shot = (
        wilson((logits.argmax(1) == judged.labels).float().mean().item(), independent)
        for logits in (fit.logits[fit.has_peers], classifier.zero_shot_logits(judged.features, data.classes))
    )
    return Result(dataset, None, "accuracy", len(judged), figure, zero_shot)

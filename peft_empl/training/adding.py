"""Teaching an adapter new classes or images with no gradient step."""

from ..adapter.prompts import active_adapter
from ..adapter.statistics import add_images, check_fresh
from ..data.labelled import LabelledImages
from ..data.names import class_records
from ..inference import PromptClassifier


def add_to_statistics(classifier: PromptClassifier, data: LabelledImages, view: str | None = None) -> int:
    """Add the images to the class statistics of the classifier's adapter. Returns how many were new to it."""
    adapter, views = active_adapter(classifier.model), list(classifier.views)
    if data.multi_label or classifier.multi_label:
        raise ValueError("Multi-label adapters have no class statistics; train with `--from` instead.")
    if view is None and len(views) > 1:
        raise ValueError(f"The adapter is a product of views; say with `--view` which to add to: {', '.join(views)}.")
    data = data.without_empty_classes()
    classes = class_records(classifier.processor.tokenizer, data.classes, adapter.room)
    check_fresh(adapter)
    features, ids = classifier.encoder.encode_cached(data.images)
    return add_images(adapter, view or views[0], classes, features, data.labels, ids)

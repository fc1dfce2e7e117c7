"""An adapter's figures on labelled images, beside the base model's."""

import warnings
from typing import Any

import torch
from torch import Tensor

from ..adapter.prompts import active_adapter
from ..backbones import backbone_of
from ..backbones.loading import tokenize
from ..data.features import Encoded
from ..data.labelled import LabelledImages
from ..data.names import class_records, read_as_words
from ..inference import PromptClassifier
from ..objectives.learners import unit
from .metrics import Classification, MultiLabel


def report(
    classifier: PromptClassifier,
    data: LabelledImages,
    encoded: Encoded | None = None,
    prompt_only: bool = False,
    samples: int | None = None,
) -> dict[str, Any]:
    """Each metric, and the same under `zero_shot_...`, choosing among the data's classes."""
    if len(data.classes) < 2:
        raise ValueError(f"Evaluation needs two classes or more; the data has only {data.classes[0]!r}.")
    if not len(data):
        raise ValueError("The data has no image of these classes.")
    adapter = active_adapter(classifier.model)
    class_records(classifier.processor.tokenizer, data.classes, adapter.room)  # a bad name stops us before encoding
    features, ids = encoded or classifier.encoder.encode_cached(data.images)
    if "empl_image_ids" in adapter.tensors and (
        seen := int(torch.isin(ids, adapter.tensors["empl_image_ids"].cpu()).sum())
    ):
        warnings.warn(f"{seen} of the {len(data)} images are training images, so this is no fair test.", stacklevel=2)

    similarity = _name_similarity(classifier, data.classes) if data.multi_label else None
    tuned = _metrics(classifier.logits(features, data.classes, prompt_only, samples), data, similarity)
    zero_shot = _metrics(classifier.zero_shot_logits(features, data.classes), data, similarity)
    return {"images": len(data), **tuned, **{f"zero_shot_{name}": value for name, value in zero_shot.items()}}


def _metrics(logits: Tensor, data: LabelledImages, similarity: Tensor | None) -> dict[str, Any]:
    if data.multi_label:
        metrics = MultiLabel().compute(predictions=logits, references=data.labels, similarity=similarity)
        per_class = metrics.pop("average_precisions")
    else:
        metrics = Classification().compute(predictions=logits.softmax(-1), references=data.labels)
        metrics["confusion"] = metrics["confusion"].tolist()
        per_class = [row[index] / sum(row) if any(row) else None for index, row in enumerate(metrics["confusion"])]
    return {**metrics, "per_class": dict(zip(data.classes, per_class, strict=True))}


def _name_similarity(classifier: PromptClassifier, labels: list[str]) -> Tensor:
    """Cosines between the names' mean word embeddings."""
    table = backbone_of(classifier.model).token_embedding.weight.detach()
    names = tokenize(classifier.processor.tokenizer, [read_as_words(label) for label in labels])
    embeddings = unit(torch.stack([table[list(name)].float().mean(0) for name in names])).cpu()
    return embeddings @ embeddings.T

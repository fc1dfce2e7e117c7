import itertools
import os
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ..adapter.prompts import Adapter, active_adapter
from ..adapter.records import classes_by_view
from ..adapter.regularizers import fill_template
from ..adapter.scoring import Scorer
from ..backbones import TokenIds, backbone_of
from ..backbones.identity import fingerprint, revision_stamp
from ..backbones.loading import tokenize
from ..cache import TensorCache, digest
from ..data.features import ImageEncoder
from ..data.names import class_records, read_as_words
from ..hub.saved import SavedAdapter
from ..objectives.learners import class_logits

#: A PIL image or a path, or any iterable of those.
Images = Any

ZERO_SHOT_TEXT = "a photo of a"
REMEMBERED_CLASS_LISTS = 16


def _is_one(images: Images) -> bool:
    return isinstance(images, Image.Image | str | os.PathLike | dict)


class PromptClassifier:
    """Classifies images with an adapted model. The text pass for a list of classes is made once.

    classifier = PromptClassifier.from_pretrained("user/adapter")
    classifier.predict("cat.jpg")
    classifier.predict_proba(["a.jpg", "b.jpg"], classes=["cat", "lynx"])
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor
        self._backbone = backbone_of(model)
        if not self._backbone.is_dual:
            raise ValueError("Classifying images needs a model with both towers, not a text model alone.")
        self.encoder = ImageEncoder(self._backbone, processor.image_processor)
        self._scorer = lru_cache(REMEMBERED_CLASS_LISTS)(self._new_scorer)
        self._zero_shot_features = lru_cache(REMEMBERED_CLASS_LISTS)(self._new_zero_shot_features)

    @classmethod
    def from_pretrained(
        cls,
        adapter: str | os.PathLike[str],
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        base_model: str | os.PathLike[str] | None = None,
    ) -> "PromptClassifier":
        """Open an adapter's folder or Hub id, on the base model that it names or on a copy at `base_model`."""
        saved = SavedAdapter.load(adapter, revision)
        model, processor = saved.load_base_model(base_model, device, dtype)
        return cls(saved.attach_to(model), processor)

    @property
    def views(self) -> dict[str, list[str]]:
        """The classes of each view. Only a product of adapters has more than one."""
        views = classes_by_view(self._adapter.config.parts)
        return {view: [record["label"] for record in records] for view, records in views.items()}

    @property
    def classes(self) -> list[str]:
        """The trained classes as they were typed; for a product of views, every pair."""
        views = self.views
        return [self.pair_name(dict(zip(views, pair, strict=True))) for pair in itertools.product(*views.values())]

    @property
    def multi_label(self) -> bool:
        return self._adapter.config.multi_label

    def pair_name(self, labels: dict[str, str]) -> str:
        """The name of a product's class, from its label in each view."""
        template = self._adapter.config.pair_template
        if template is None or len(labels) < 2:
            return " ".join(labels[view] for view in self.views)
        return fill_template(template, labels)

    def predict(
        self,
        images: Images,
        classes: Sequence[str] | None = None,
        *,
        prompt_only: bool = False,
        samples: int | None = None,
        allow_none: bool = False,
    ) -> Any:
        """The class of one image, or a list for many. A multi-label adapter gives each image a list of classes.

        With `allow_none`, an image that is unlike all the trained classes gets None.
        """
        names, options = self._names(classes), {"prompt_only": prompt_only, "samples": samples}
        answers = [
            answer["labels" if self.multi_label else "label"]
            for features in self.encoder.encode([images] if _is_one(images) else images)
            for answer in self.answers(features, names, allow_none=allow_none, **options)
        ]
        return answers[0] if _is_one(images) else answers

    def predict_proba(
        self,
        images: Images,
        classes: Sequence[str] | None = None,
        *,
        prompt_only: bool = False,
        samples: int | None = None,
    ) -> Tensor:
        """(classes,) for one image, (images, classes) for many. `samples` turns on EMPL's sampled prediction."""
        names = self._names(classes)
        rows = [
            self._probabilities(self.logits(features, names, prompt_only, samples))
            for features in self.encoder.encode([images] if _is_one(images) else images)
        ]
        probabilities = torch.cat(rows) if rows else torch.empty(0, len(names))
        return probabilities[0] if _is_one(images) else probabilities

    @torch.no_grad()
    def logits(
        self,
        features: Tensor,
        classes: Sequence[str] | None = None,
        prompt_only: bool = False,
        samples: int | None = None,
    ) -> Tensor:
        """(images, classes), from raw image features."""
        scorer = self._current_scorer(classes, samples)
        return torch.cat([scorer(chunk.to(self._backbone.device), prompt_only).cpu() for chunk in features.split(4096)])

    def zero_shot_logits(self, features: Tensor, classes: Sequence[str] | None = None) -> Tensor:
        """The base model's, for "a photo of a NAME"."""
        texts = self._zero_shot_features(self._text_tower_stamp(), tuple(self._names(classes)))
        return class_logits(features, texts, self._backbone.logit_scale) + self._backbone.logit_bias

    @torch.no_grad()
    def answers(
        self, features: Tensor, classes: Sequence[str], allow_none: bool = False, **options: Any
    ) -> list[dict[str, Any]]:
        """For each raw image feature its `label`, its `scores` and, from a multi-label adapter, its `labels`."""
        answers: list[dict[str, Any]] = []
        for row in self._probabilities(self.logits(features, classes, **options)):
            scores = dict(zip(classes, row.tolist(), strict=True))
            ranked = sorted(scores, key=scores.__getitem__, reverse=True)
            present = {"labels": [name for name in ranked if scores[name] >= 0.5]} if self.multi_label else {}
            answers.append({"label": ranked[0], **present, "scores": scores})
        if allow_none and not self.multi_label:
            fits_none = self._current_scorer(classes, options.get("samples")).fits_none
            for answer in itertools.compress(answers, fits_none(features.to(self._backbone.device))):
                answer["label"] = None
        return answers

    def _probabilities(self, logits: Tensor) -> Tensor:
        if self.multi_label:
            return (logits - (self._adapter.config.label_threshold or 0.0)).sigmoid()
        return logits.softmax(-1)

    @property
    def _adapter(self) -> Adapter:
        return active_adapter(self.model)

    def _names(self, classes: Sequence[str] | None) -> list[str]:
        if isinstance(classes, str):
            raise TypeError(f"`classes` must be a list of names, not the one string {classes!r}.")
        names = self.classes if classes is None else list(classes)
        if not names:
            raise ValueError("There are no classes to choose among: pass `classes`.")
        return names

    def _text_tower_stamp(self) -> str:
        return str(revision_stamp(self._backbone.text_modules()))

    def _current_scorer(self, classes: Sequence[str] | None, samples: int | None) -> Scorer:
        """A remembered scorer, unless the adapter or the text tower has changed since."""
        adapter = self._adapter
        weights = [part["weight"] for part in adapter.config.parts]
        state = digest([adapter.tensors["empl_context"], repr([adapter.config, weights]), self._text_tower_stamp()])
        return self._scorer(adapter, state, tuple(self._names(classes)), samples)

    def _new_scorer(self, adapter: Adapter, state: str, labels: tuple[str, ...], samples: int | None) -> Scorer:
        records = class_records(self.processor.tokenizer, labels, adapter.room)
        names = [tuple(record["token_ids"]) for record in records]
        return Scorer(adapter, names, samples, self._features_kept_on_disk if list(labels) == self.classes else None)

    def _features_kept_on_disk(self, names: Sequence[TokenIds], context: Tensor) -> Tensor:
        """So that a server starts without a text pass."""
        adapter, cache = self._adapter, TensorCache("texts")
        key = digest([fingerprint(self._backbone.text_modules()), context, adapter.frame(names)[0]])
        if (features := cache.get(key)) is None:
            cache.put(key, features := adapter.features(names, context))
        return features.view(len(names), len(context), -1).to(context)

    def _new_zero_shot_features(self, stamp: str, labels: tuple[str, ...]) -> Tensor:
        texts = [f"{ZERO_SHOT_TEXT} {read_as_words(label)}" for label in labels]
        return self._adapter.frozen_features(tokenize(self.processor.tokenizer, texts, opening=True), ()).cpu()

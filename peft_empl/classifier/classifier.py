import itertools
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapter.card import Card
from ..adapter.model import Adapter
from ..adapter.naming import class_names
from ..adapter.prediction import Scoring, has_pooled_only, zero_shot_head
from ..adapter.starting import new_adapter
from ..adapter.state import Origin
from ..adapter.views import pairs_of
from ..backbones import backbone_of
from ..backbones.engines import Engine, choose_engine
from ..backbones.identity import files_stamp, revision_stamp
from ..backbones.loading import load_base_model
from ..data.features import ImageEncoder
from ..data.images import is_one_image
from ..heads.head import Head, ProductHead
from ..numerics import unit
from ..settings import Settings
from ..tuner.live import snapshot
from ..tuner.saved import SavedAdapter, load_unless_base_model
from .remembered import RememberedHeads
from .sorting import UNSURE

#: A path, a folder, a PIL image, a file's bytes, an open file, an array or tensor of pixels, or any iterable of those.
Images = Any

ROWS_AT_ONCE = 4096


class PromptClassifier:
    """Classifies images with an adapted model, or zero-shot with a base model.

    classifier = PromptClassifier.from_pretrained("user/adapter")
    classifier.predict("cat.jpg")
    classifier("cat.jpg", classes=["cat", "lynx"], top_k=1)
    """

    def __init__(self, model: Any, processor: Any) -> None:
        self.model = model
        self.processor = processor
        self.card = Card()
        self._backbone = backbone_of(model)
        if not self._backbone.is_dual:
            raise ValueError("Classifying images needs a model with both towers, not a text model alone.")
        self._heads = RememberedHeads()
        self._untrained: Adapter | None = None
        self._stock_weights: object = None
        self._engine: Engine | None = None
        self._asked: tuple[Any, str | None] = (None, None)

    @classmethod
    def from_pretrained(
        cls,
        adapter: str | os.PathLike[str] | SavedAdapter,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        revision: str | None = None,
        base_model: str | os.PathLike[str] | None = None,
        backend: str | None = None,
    ) -> "PromptClassifier":
        """Open an adapter's folder or Hub id, on the base model that it names or on a copy at `base_model`.

        A base model's own folder or id gives a zero-shot classifier. With no `dtype`, images are encoded in the
        fastest one that is safe on this device.
        """
        if saved := adapter if isinstance(adapter, SavedAdapter) else load_unless_base_model(adapter, revision):
            return cls.of_saved(saved, device, dtype, base_model, backend)
        if base_model:
            raise ValueError(f"{str(adapter)!r} is a base model itself, so `base_model` has no use.")
        name, _, branch = (str(adapter), "", "") if os.path.isdir(str(adapter)) else str(adapter).partition("@")
        classifier = cls(*load_base_model(name, device, dtype, branch or revision))
        classifier._untrained = classifier._new_adapter(branch or revision)
        classifier.opened_by_name(dtype, backend, branch or revision)
        return classifier

    @property
    def views(self) -> dict[str, list[str]]:
        """The classes of each view. Only a product of adapters has more than one."""
        return {view: [name.label for name in classes.names] for view, classes in self.adapter.state.views.items()}

    @property
    def classes(self) -> list[str]:
        """The adapter's classes as they were typed; for a product of views, every pair."""
        first, *others = self.views.values()
        return list(pairs_of(self.adapter.state)) if others else first

    @property
    def multi_label(self) -> bool:
        return self.adapter.state.multi_label

    def __call__(
        self, images: Images, classes: Sequence[str] | None = None, top_k: int | None = None, **options: Any
    ) -> Any:
        """For one image a list of `{"label": ..., "score": ...}`, best first, and for many a list of those."""
        if top_k is not None and top_k < 1:
            raise ValueError(f"`top_k` must be 1 or more, not {top_k}.")
        names = self.names(classes, options.get("view"))
        probabilities = self.predict_proba(images, names, **options).view(-1, len(names))
        scores, order = (one[:, :top_k].tolist() for one in probabilities.sort(descending=True, stable=True))
        answers = [
            [{"label": names[index], "score": score} for index, score in zip(*row, strict=True)]
            for row in zip(order, scores, strict=True)
        ]
        return answers[0] if is_one_image(images) else answers

    def predict(
        self,
        images: Images,
        classes: Sequence[str] | None = None,
        *,
        prompt_only: bool = False,
        samples: int | None = None,
        allow_none: bool = False,
        view: str | None = None,
    ) -> Any:
        """The class of one image, or a list for many. A multi-label adapter gives each image a list of classes.

        With `allow_none`, an image that is unlike all the trained classes gets None.
        """
        head, key = self.head(classes, Scoring(prompt_only, samples, view)), "labels" if self.multi_label else "label"
        answers = [
            answer[key]
            for features in self.encoder.encode(images)
            for answer in self.answers(head, features, allow_none, top_k=1)
        ]
        return answers[0] if is_one_image(images) else answers

    def predict_proba(
        self,
        images: Images,
        classes: Sequence[str] | None = None,
        *,
        prompt_only: bool = False,
        samples: int | None = None,
        view: str | None = None,
    ) -> Tensor:
        """(classes,) for one image, (images, classes) for many. `samples` turns on EMPL's sampled prediction."""
        head = self.head(classes, Scoring(prompt_only, samples, view))
        rows = [head.probabilities(self._run(head, features)) for features in self.encoder.encode(images)]
        probabilities = torch.cat(rows) if rows else torch.empty(0, len(head.names))
        return probabilities[0] if is_one_image(images) else probabilities

    def embed(self, images: Images) -> Tensor:
        """The base model's unit features: (size,) for one image, (images, size) for many."""
        size = self._backbone.feature_size
        features = unit(torch.cat([torch.empty(0, size), *(batch[:, :size] for batch in self.encoder.encode(images))]))
        return features[0] if is_one_image(images) else features

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        self.saved().save_pretrained(save_directory)

    def push_to_hub(self, repo_id: str, *options: Any, **named_options: Any) -> Any:
        """Takes `private`, `token`, `commit_message` and `revision`."""
        return self.saved().push_to_hub(repo_id, *options, **named_options)

    # The rest serves the package's other modules.

    @classmethod
    def of_saved(
        cls,
        saved: SavedAdapter,
        device: Any,
        dtype: Any,
        base_model: Any,
        backend: str | None,
        text_layers: bool = True,
    ) -> "PromptClassifier":
        model, processor = saved.load_base_model(base_model, device, dtype, text_layers)
        classifier = cls(saved.attach_to(model), processor)
        classifier.card = saved.card
        classifier.opened_by_name(saved.dtype_for(dtype), backend, None if base_model else saved.config.revision)
        return classifier

    @property
    def adapter(self) -> Adapter:
        """The model's active adapter, or else an untrained one, which is zero-shot."""
        if (adapter := getattr(self._backbone.token_embedding, "active", None)) is None:
            adapter = self._untrained = self._untrained or self._new_adapter()
        adapter.use_tokenizer(self.processor.tokenizer)
        return adapter

    @property
    def encoder(self) -> ImageEncoder:
        return ImageEncoder(self._backbone, self.processor.image_processor, self.adapter.layers, self._engine)

    def saved(self) -> SavedAdapter:
        return SavedAdapter.of(snapshot(self.adapter), self.card)

    def names(self, classes: Sequence[str] | None, view: str | None = None) -> list[str]:
        if isinstance(classes, str):
            raise TypeError(f"`classes` must be a list of names, not the one string {classes!r}.")
        if classes is None:
            classes = self.classes if view is None else self.views[self.adapter.state.parts_of(view)[0].view]
        if not (names := list(classes)):
            raise ValueError("There are no classes to choose among: pass `classes`.")
        return names

    def head(self, classes: Sequence[str] | None = None, scoring: Scoring | None = None) -> Head | ProductHead:
        scoring = scoring or Scoring()
        return self._heads.get(self.adapter, self.names(classes, scoring.view), scoring)

    def logits(self, features: Tensor, classes: Sequence[str] | None = None, **options: Any) -> Tensor:
        """(images, classes), from raw image features. The options are those of `Scoring`."""
        return self._run(
            self.head(classes, Scoring(**options, pooled_only=has_pooled_only(self.adapter, features))), features
        )

    def zero_shot_logits(self, features: Tensor, classes: Sequence[str] | None = None) -> Tensor:
        return self._run(zero_shot_head(self.adapter, class_names(self.adapter, self.names(classes))), features)

    @torch.no_grad()
    def answers(
        self,
        head: Head | ProductHead,
        features: Tensor,
        allow_none: bool = False,
        top_k: int | None = None,
        min_score: float | None = None,
    ) -> list[dict[str, Any]]:
        """For each raw image feature its `label`, its `scores` and, from a multi-label adapter, its `labels`."""
        logits, answers, multi_label = self._run(head, features), [], self.multi_label
        for row in head.probabilities(logits):
            scores, ranked = row.tolist(), row.argsort(descending=True, stable=True).tolist()
            present = [index for index in ranked if scores[index] >= max(min_score or 0, 0.5)] if multi_label else []
            shown = range(len(scores)) if top_k is None else ranked[: max(top_k, len(present))]
            answer: dict[str, Any] = {
                "label": UNSURE if scores[ranked[0]] < (min_score or 0) else head.names[ranked[0]]
            }
            answer |= {"labels": [head.names[index] for index in present]} if multi_label else {}
            answers.append(answer | {"scores": {head.names[index]: scores[index] for index in shown}})
        if allow_none and not multi_label:
            fits_none = head.fits_none(features.to(self._backbone.device), logits.to(self._backbone.device))
            for answer in itertools.compress(answers, fits_none.tolist()):
                answer["label"] = None
        return answers

    def opened_by_name(self, dtype: Any, backend: str | None, revision: str | None = None) -> None:
        """The towers are as their files have them, so neither a pickle nor a cache key needs the weights."""
        self._engine, self._asked = choose_engine(self._backbone, dtype, backend), (dtype, backend)
        self._stock_weights = self._weights_stamp()
        if files := files_stamp(self._backbone.model, revision):
            self.adapter.known_as(files)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._stock_weights == self._weights_stamp():
            device, (dtype, backend) = "cpu" if self._backbone.device.type == "cpu" else None, self._asked
            return type(self).from_pretrained, (self.saved(), device, dtype, None, None, backend)
        return type(self), (self.model, self.processor), {"card": self.card}

    def _weights_stamp(self) -> object:
        return revision_stamp([*self._backbone.vision_modules(), *self._backbone.text_modules()])

    def _new_adapter(self, revision: str | None = None) -> Adapter:
        origin = Origin(self._backbone.model.name_or_path or None, revision)
        return new_adapter(self._backbone, Settings(), origin, self.processor.tokenizer)

    @torch.no_grad()
    def _run(self, head: Head | ProductHead, features: Tensor) -> Tensor:
        return torch.cat([head(chunk.to(self._backbone.device)).cpu() for chunk in features.split(ROWS_AT_ONCE)])

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import tee
from typing import Any

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers import ProcessorMixin

from ..adapter.adapter import Adapter
from ..adapter.model import AdaptedModel, Classes, Scoring
from ..adapter.opening import AnyAdapter, load, zero_shot_model
from ..adapter.storage.card import Result
from ..backbones import backbone_of
from ..backbones.engines import Engine, choose_engine
from ..backbones.identity import revision_stamp
from ..data.features import ImageEncoder, sources_of
from ..data.images import UnreadableImageError, is_dataset, is_one_image, path_of
from ..data.pile import list_pile
from ..heads.classes import answering
from ..messages import warn
from ..numerics import unit
from ..tuner.live import attach
from .answers import Answer, Answerer, check_top_k
from .search import Match, search_pile

#: A path, a folder, a PIL image, a file's bytes, an open file, pixels, a dataset, or any iterable.
Images = Any
Dtype = str | torch.dtype | None


class PromptClassifier:
    """Classifies images with an adapted model, or zero-shot with a base model.

        classifier = PromptClassifier.from_pretrained("user/adapter")
        classifier.predict("cat.jpg")
        classifier("cat.jpg", classes=["cat", "lynx"], top_k=1)

    A pickle of it is for passing it to another process. To keep it, use `save_pretrained`.

    Args:
        model: A CLIP or SigLIP model with both towers, adapted or bare.
        processor: Its processor, as from `AutoProcessor`.
    """

    def __init__(self, model: nn.Module, processor: ProcessorMixin) -> None:
        self.model, self.processor = model, processor
        self._backbone = backbone_of(model)
        if not self._backbone.is_dual:
            raise ValueError("Classifying images needs a model with both towers, not a text model alone.")
        self._zero_shot: AdaptedModel | None = None
        self._results: Sequence[Result] = ()
        self._engine: Engine | None = None
        self._loaded: tuple[object, Dtype, str | None] = (None, None, None)

    @classmethod
    def from_pretrained(
        cls,
        adapter: AnyAdapter,
        device: str | torch.device | None = None,
        dtype: Dtype = None,
        revision: str | None = None,
        base_model: str | os.PathLike[str] | None = None,
        backend: str | None = None,
    ) -> "PromptClassifier":
        """Open an adapter on the base model that it names.

        Args:
            adapter: A folder, a Hub id, `ID@REVISION`, or a result of `compose`, `add` or `edit`. A base model's own
                folder or id gives a zero-shot classifier.
            device: Where the model runs. None: a GPU if there is one.
            dtype: The precision; "float32" is exact. None: images are encoded in the fastest that is safe here.
            revision: The branch, tag or commit of a Hub id.
            base_model: A copy of the adapter's base model, if it has moved.
            backend: What runs the image tower: "torch" or "openvino".
        """
        found, base, processor, dtype = load(adapter, device, dtype, base_model, revision=revision)
        if found is None:
            return of_loaded(base, processor, dtype, backend, (), cls)
        return of_loaded(attach(found, base), processor, dtype, backend, found.results, cls)

    @property
    def views(self) -> dict[str, list[str]]:
        """The classes of each view. Only a product has more than one."""
        return {view: self._adapted.labels(view) for view in self._adapted.adapter.views}

    @property
    def classes(self) -> list[str]:
        """The adapter's classes as they were typed; for a product of views, every pair."""
        return self._adapted.labels()

    @property
    def multi_label(self) -> bool:
        """Whether an image gets any number of tags, and not one class."""
        return self._adapted.adapter.multi_label

    def __call__(self, images: Images, classes: Classes | None = None, top_k: int | None = None, **options: Any) -> Any:
        """For one image a list of `{"label": ..., "score": ...}`, best first, and for many a list of those.

        Args:
            images: As for `predict`.
            classes: As for `predict`.
            top_k: How many classes to list. None: all.
            options: `prompt_only`, `samples` and `view`, as for `predict`.
        """
        check_top_k(top_k)
        names, probabilities = self._probabilities(images, classes, Scoring(**options))
        scores, order = (one[:, :top_k].tolist() for one in probabilities.sort(descending=True, stable=True))
        answers = [
            [{"label": names[index], "score": score} for index, score in zip(*row, strict=True)]
            for row in zip(order, scores, strict=True)
        ]
        return answers[0] if is_one_image(images) else answers

    def predict(
        self,
        images: Images,
        classes: Classes | None = None,
        *,
        prompt_only: bool = False,
        samples: int | None = None,
        allow_none: bool = False,
        view: str | None = None,
    ) -> Any:
        """The class of one image, or a list for many. A multi-label adapter gives each image a list of tags.

        One class alone is a filter, whose answer is that class or None.

        Args:
            images: A path, a folder, a PIL image, a file's bytes, an open file, pixels, or any iterable of those. Or
                a dataset, in which a row that cannot be read gets None and a warning.
            classes: Any names to choose among, or a mapping from each label to the text or texts that the model
                reads for it. None: the adapter's own.
            prompt_only: Ignore the class statistics.
            samples: EMPL's sampled prediction, with so many prompts.
            allow_none: Answer None for an image that is unlike all the trained classes.
            view: Of a product: choose among this view's classes alone.
        """
        model = self._adapted
        answerer = Answerer(model, classes, Scoring(prompt_only, samples, view), allow_none, top_k=1)
        answers = self._answers(answerer, images, is_strict=not is_dataset(images))
        labels = [answer.get(model.adapter.task.answer_key) for answer in answers]
        return labels[0] if is_one_image(images) else labels

    def classify(
        self,
        images: Images,
        classes: Classes | None = None,
        top_k: int | None = 1,
        min_score: float | None = None,
        allow_none: bool = False,
        **options: Any,
    ) -> Any:
        """For one image `{"image": ..., "label": ..., "scores": ..., "novelty": ...}`, and for many a list of those.

        `novelty` is above 0 for an image that is unlike all the trained classes; None: the adapter cannot tell.
        Among many, an image that cannot be read gets a warning, no label, and the key `error`.

        Args:
            images: As for `predict`.
            classes: As for `predict`.
            top_k: How many classes `scores` lists. None: all.
            min_score: Below this probability the label is "unsure".
            allow_none: As for `predict`.
            options: `prompt_only`, `samples` and `view`, as for `predict`.
        """
        answerer = Answerer(self._adapted, classes, Scoring(**options), allow_none, top_k, min_score)
        answerer.check_names(is_written=False)
        answers = list(self._answers(answerer, images, is_strict=is_one_image(images)))
        return answers[0] if is_one_image(images) else answers

    def predict_proba(
        self,
        images: Images,
        classes: Classes | None = None,
        *,
        prompt_only: bool = False,
        samples: int | None = None,
        view: str | None = None,
    ) -> Tensor:
        """Probabilities: (classes,) for one image, and (images, classes) for many.

        Args:
            images: As for `predict`.
            classes: As for `predict`.
            prompt_only: Ignore the class statistics.
            samples: EMPL's sampled prediction, with so many prompts.
            view: Of a product: choose among this view's classes alone.
        """
        probabilities = self._probabilities(images, classes, Scoring(prompt_only, samples, view))[1]
        return probabilities[0] if is_one_image(images) else probabilities

    def search(
        self,
        images: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
        text: str | None = None,
        *,
        like: Images = None,
        unlike: Images = None,
        top_k: int | None = None,
    ) -> list[Match]:
        """Rank a pile: `[{"image": ..., "score": ...}, ...]`, best first. A file that cannot be read gets a warning.

        A score is in standard deviations above the pile's mean.

        Args:
            images: The pile: a folder or a file, or a list of them.
            text: What the images should show. The adapter puts its context around it.
            like: Examples, in any form that `predict` takes.
            unlike: Counter-examples, likewise.
            top_k: How many images to list. None: all.
        """
        paths: list[Any] = list(images) if isinstance(images, Iterable) and not isinstance(images, str) else [images]
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise TypeError("A pile is given by its folders or files, so that each match has a name.")
        files = list_pile(list(map(os.fspath, paths)))
        matches, errors = search_pile(self._adapted, self._encoder, files, text, like, unlike, top_k)
        for error in errors:
            warn(str(error))
        return matches

    def embed(self, images: Images) -> Tensor:
        """The base model's unit features: (size,) for one image, and (images, size) for many.

        Args:
            images: As for `predict`.
        """
        size = self._backbone.feature_size
        features = unit(torch.cat([torch.empty(0, size), *(batch[:, :size] for batch in self._encoder.encode(images))]))
        return features[0] if is_one_image(images) else features

    def embed_text(self, texts: str | Classes) -> Tensor:
        """Unit features under the adapter's prompt: (size,) for one text, and (texts, size) for many.

        Args:
            texts: A bare name or phrase, or a list of them. The adapter puts its context around each.
        """
        model = self._adapted
        many = [texts] if isinstance(texts, str) else texts
        one_each = [{label: many[label]} if isinstance(many, Mapping) else [label] for label in many]
        names, view = model.described([model.class_names(one)[0] for one in one_each], None)
        if not names:
            return torch.empty(0, self._backbone.feature_size)
        features = unit(model.tuned_features(names, model.context(view))).cpu()
        return features[0] if isinstance(texts, str) else features

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the adapter and its card as a standard PEFT folder.

        Args:
            save_directory: The folder, which is made if need be.
        """
        self._snapshot().save_pretrained(save_directory)

    def push_to_hub(
        self,
        repo_id: str,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str | None = None,
        revision: str | None = None,
    ) -> CommitInfo:
        """Upload the adapter and its card in one commit.

        Args:
            repo_id: The repository, which is made if need be.
            private: Whether it is made private.
            token: The Hub's. None: that of `hf auth login`, or HF_TOKEN.
            commit_message: The commit's title.
            revision: The branch, which is made if need be.
        """
        return self._snapshot().push_to_hub(repo_id, private, token, commit_message, revision)

    def __reduce__(self) -> tuple[object, ...]:
        stamp, dtype, backend = self._loaded
        if stamp == self._weights_stamp():  # the towers are as their files have them
            device = "cpu" if self._backbone.device.type == "cpu" else None
            return _reopened, (type(self), self._snapshot(), device, dtype, backend)
        return type(self), (self.model, self.processor), {"_results": self._results}

    @property
    def _adapted(self) -> AdaptedModel:
        """The model under its active adapter, or else under an untrained one."""
        if (model := getattr(self._backbone.token_embedding, "active", None)) is None:
            model = self._zero_shot = self._zero_shot or zero_shot_model(self._backbone, self.processor.tokenizer)
        model.text.use_tokenizer(self.processor.tokenizer)
        return model

    @property
    def _encoder(self) -> ImageEncoder:
        model = self._adapted
        image_processor = model.image_processor(self.processor.image_processor)
        return ImageEncoder(self._backbone, image_processor, model.layers, self._engine)

    def _snapshot(self) -> Adapter:
        return replace(self._adapted.snapshot(), results=self._results)

    def _answers(self, answerer: Answerer, images: Images, is_strict: bool) -> Iterator[Answer]:
        sources = sources_of(images)
        sources, named = (sources, sources) if isinstance(sources, list) else tee(sources)
        for row, (answer, source) in enumerate(zip(answerer.each(self._encoder, sources), named, strict=True)):
            if "error" in answer and is_strict:
                raise UnreadableImageError(answer["error"])
            if "error" in answer:
                warnings.warn(f"No answer for row {row}. {answer['error']}", stacklevel=3)
            yield {"image": path_of(source), **answer}

    def _probabilities(self, images: Images, classes: Classes | None, scoring: Scoring) -> tuple[list[str], Tensor]:
        model = self._adapted
        head = answering(model.head_for(classes, scoring))
        rows = [head.probabilities(model.run(head, features)) for features in self._encoder.encode(images)]
        return head.names, torch.cat(rows) if rows else torch.empty(0, len(head.names))

    def _weights_stamp(self) -> object:
        return revision_stamp([*self._backbone.vision_modules(), *self._backbone.text_modules()])


def _reopened(
    kind: type[PromptClassifier], adapter: Adapter, device: str | None, dtype: Dtype, backend: str | None
) -> PromptClassifier:
    """A plain function, which `datasets` can hash by its name."""
    return kind.from_pretrained(adapter, device, dtype, backend=backend)


def of_loaded(
    model: nn.Module,
    processor: ProcessorMixin,
    dtype: Dtype,
    backend: str | None,
    results: Sequence[Result],
    kind: type[PromptClassifier] = PromptClassifier,
) -> PromptClassifier:
    """The classifier of a base model that we loaded by name, so that a pickle need not hold its weights."""
    classifier = kind(model, processor)
    classifier._engine = choose_engine(classifier._backbone, dtype, backend)
    classifier._results = results
    classifier._loaded = (classifier._weights_stamp(), dtype, backend)
    return classifier


def model_and_encoder(classifier: PromptClassifier) -> tuple[AdaptedModel, ImageEncoder]:
    return classifier._adapted, classifier._encoder

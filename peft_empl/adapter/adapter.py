"""An adapter: its parts and its base model's record. Every answer is a function of these and a list of names."""

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..backbones.layers import POOLED, Layers
from ..backbones.tuned import TOWER_WEIGHTS, TunedTower
from ..cache import digest
from ..data.features import FeatureSet
from ..heads.classes import ClassModel
from ..heads.folds import NEVER_HELD_OUT
from ..heads.tasks import SINGLE_LABEL, TAGS, Model, Task
from ..messages import warn
from ..prompts.kinds import scaled_weights
from ..prompts.names import ClassList
from ..settings import Settings, checked_settings
from .parts import CountedImages, Labelling, Part, find_redundant
from .storage.card import CardFacts, Result, is_on_hub, public_name, render_card
from .storage.config import EMPLConfig, origin_of, records_of
from .storage.files import CONFIG_FILE, WEIGHTS_FILE, card_header, check_license, find_file, save_adapter, upload
from .storage.formats import SAVED_PREFIX, Tensors, checked_tensors, read_parts, write_parts
from .storage.records import AdapterRecord, Origin, Records, check_size


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Adapter(AdapterRecord):
    """An adapter apart from any model: what `compose`, `add` and `edit` return."""

    settings: Settings
    origin: Origin
    #: Change them through `with_parts`, which keeps the rest in step.
    parts: tuple[Part, ...]
    #: What is merged into the base model's image tower.
    tower: TunedTower | None = None
    #: For the card. They hold for these very parts, and are not part of the saved adapter.
    results: Sequence[Result] = field(default=())
    _models: dict[tuple[str, bool], Model] = field(default_factory=dict, init=False)

    def __repr__(self) -> str:
        return f"<adapter of {len(self.classes)} classes for {self.origin.base_model_name_or_path!r}>"

    # What it holds

    @property
    def classes(self) -> list[str]:
        """The labels of all its classes."""
        return [name.label for classes in self.views.values() for name in classes.names]

    @property
    def task(self) -> Task:
        return TAGS if self.multi_label else SINGLE_LABEL

    @cached_property
    def views(self) -> dict[str, ClassList]:
        views = dict.fromkeys(part.view for part in self.parts)
        return {view: ClassList(name for part in self.parts_of(view) for name in part.classes) for view in views}

    def parts_of(self, view: str) -> list[Part]:
        if not (parts := [part for part in self.parts if part.view == view]):
            raise ValueError(f"The adapter has no view {view!r}; it has {', '.join(map(repr, self.views))}.")
        return parts

    def places(self, part: Part) -> Tensor:
        """The index of each of the part's classes in its view."""
        return torch.tensor([self.views[part.view].index(name) for name in part.classes], dtype=torch.long)

    def labellings(self, view: str) -> dict[Part, Labelling]:
        labelled = [part for part in self.parts_of(view) if not part.is_pool]
        return {part: Labelling(part.images, self.places(part)) for part in labelled if part.images}

    @property
    def images(self) -> list[CountedImages]:
        return [part.images for part in self.parts if part.images]

    @property
    def layers(self) -> Layers:
        """The earlier layers that some part's statistics describe."""
        return max((images.layers for images in self.images), default=POOLED)

    @property
    def image_ids(self) -> Tensor:
        """Of all that it has learned from."""
        tuned_on = self.tower.image_ids if self.tower else torch.empty(0, dtype=torch.long)
        return torch.cat([tuned_on, *(images.ids for images in self.images)])

    def groups_of(self, data: FeatureSet) -> Tensor:
        """For folds. A tower knows the images that it was tuned on, whatever the statistics leave out."""
        if self.tower is None:
            return data.groups
        seen = data.groups[torch.isin(data.ids, self.tower.image_ids)]
        return data.groups.masked_fill(torch.isin(data.groups, seen), NEVER_HELD_OUT)

    def counts(self, view: str) -> Tensor:
        """The labelled images of each class."""
        counts = torch.zeros(len(self.views[view].names), dtype=torch.float64)
        for part, labelling in self.labellings(view).items():
            counts.index_add_(0, labelling.places, part.counts * (not labelling.images.redundant))
        return counts

    def labels_digest(self, view: str) -> str:
        """Stands for a view's texts and labelled images, whatever parts they are in."""
        texts = [name.texts for name in self.views[view].names]
        order = {text: rank for rank, text in enumerate(sorted(set(texts)))}
        ranks, labellings = torch.tensor([order[text] for text in texts]), self.labellings(view).values()
        pairs = {
            pair
            for one in labellings
            for pair in zip(one.pairs[:, 0].tolist(), ranks[one.pairs[:, 1]].tolist(), strict=True)
        }
        ids = {id for one in labellings for id in one.images.ids.tolist()}
        return digest([str(sorted(texts)), str(sorted(pairs)), str(sorted(ids))])

    def model_of(self, view: str, pooled_only: bool = False) -> Model | None:
        """The statistics of a view's parts together."""
        if view in self.recipes and (view, pooled_only) not in self._models:
            with torch.inference_mode(False):  # a later call may want gradients
                self._models[view, pooled_only] = self._merged(view, pooled_only)
        return self._models.get((view, pooled_only))

    def _merged(self, view: str, pooled_only: bool) -> Model:
        counted = {part: part.images for part in self.parts_of(view) if part.images and not part.images.redundant}
        layers = POOLED if pooled_only else min(images.layers for images in counted.values())
        pieces: dict[Part, Any] = {part: images.limited_to(layers).statistics for part, images in counted.items()}
        shared = [self.places(part) for part in counted], len(self.views[view].names), layers
        model = self.task.model.of_parts(list(pieces.values()), *shared, self.recipes[view])
        if isinstance(model, ClassModel) and any(part.is_pool for part in counted):
            labelled = [one.scaled(0.0) if part.is_pool else one for part, one in pieces.items()]
            weights = self._head_weights(view, with_pool=False) or model.weights
            return replace(model, labelled=self.task.model.of_parts(labelled, *shared, weights))
        return model

    # Changing it

    def with_parts(self, parts: Sequence[Part]) -> "Adapter":
        """All that follows from the parts is made anew, so that it cannot depend on what the adapter held before."""
        check_size(len(parts), sum(len(part.classes) for part in parts))
        draft = replace(self, parts=tuple(parts), results=())
        while stale := [part for part in draft.parts if part.is_pool and not draft._fits_labels(part)]:
            draft = replace(draft, parts=tuple(part for part in draft.parts if part not in stale))
            warn(
                "The labels or classes have changed, so the unlabelled images' pseudo-labels are dropped. "
                "Make them again with `peft-empl add ADAPTER --unlabelled DIR --output_dir ADAPTER`."
            )
        labellings = {part: one for view in draft.views for part, one in draft.labellings(view).items()}
        by_view = ([one for part, one in labellings.items() if part.view == view] for view in draft.views)
        redundant = {one for of_view in by_view for one in find_redundant(of_view)}
        weights = scaled_weights([part.context for part in draft.parts], [part.weight for part in draft.parts])
        settled = tuple(
            replace(
                part,
                weight=weight,
                images=part.images and replace(part.images, redundant=labellings.get(part) in redundant),
            )
            for part, weight in zip(draft.parts, weights, strict=True)
        )
        draft = replace(draft, parts=settled)
        return replace(draft, recipes={view: one for view in draft.views if (one := draft._head_weights(view))})

    def without_pool(self, view: str) -> "Adapter":
        kept = [part for part in self.parts if not (part.view == view and part.is_pool)]
        return self if len(kept) == len(self.parts) else self.with_parts(kept)

    def _fits_labels(self, pool: Part) -> bool:
        labelled = replace(self, parts=tuple(part for part in self.parts if not part.is_pool))
        made_from = pool.images and pool.images.pseudo_labels_from
        return pool.view in labelled.views and made_from == labelled.labels_digest(pool.view)

    def _head_weights(self, view: str, with_pool: bool = True) -> Any:
        parts = [part for part in self.parts_of(view) if with_pool or not part.is_pool]
        counted = {part: part.images for part in parts if part.images and not part.images.redundant}
        # A pool's weights stand for the parts whose classes it covers, and a part without images has fitted nothing.
        pooled = {name.identity for part in parts if part.is_pool for name in part.classes}
        fitted: list[Any] = [
            images.head_weights
            for part, images in counted.items()
            if part.is_pool or (part.counts.any() and not pooled >= {name.identity for name in part.classes})
        ] or [images.head_weights for images in counted.values()]
        if not fitted:
            return None
        with_images = {index for part in counted for index in self.places(part)[part.counts > 0].tolist()}
        weights = type(fitted[0]).mean(fitted, max(len(with_images), 1))
        return weights.for_bare_prompt() if any(part.is_bare_prompt for part in parts) else weights

    # Its saved form

    @classmethod
    def read(cls, config: EMPLConfig, tensors: Tensors, tower: TunedTower | None) -> "Adapter":
        records = records_of(config)
        adapter = cls(
            **{one.name: getattr(records, one.name) for one in fields(AdapterRecord)},
            settings=checked_settings(vars(config)),
            origin=origin_of(config),
            parts=read_parts(records, tensors),
            tower=tower,
        )

        def traced(part: Part) -> Part:
            """A pool that does not say what it was made from is taken to fit the labels that it came with."""
            if part.images is None or part.images.pseudo_labels_from != "":
                return part
            return replace(part, images=replace(part.images, pseudo_labels_from=adapter.labels_digest(part.view)))

        return replace(adapter, parts=tuple(map(traced, adapter.parts)))

    def written(self) -> tuple[dict[str, Any], Tensors]:
        """The values of its config, as plain data, and its tensors."""
        parts, tensors = write_parts(self.parts, self.base.width)
        own = {one.name: getattr(self, one.name) for one in fields(AdapterRecord)}
        records = Records(**own, parts=parts, tower_key=self.tower.key if self.tower else None)
        return json.loads(json.dumps(asdict(self.settings) | asdict(self.origin) | asdict(records))), tensors

    @cached_property
    def config(self) -> EMPLConfig:
        """PEFT's config of it."""
        return EMPLConfig(**self.written()[0], inference_mode=True)

    @classmethod
    def load(cls, source: str | os.PathLike[str], revision: str | None = None) -> "Adapter":
        """From a folder or a Hub id. Its files are plain data, and are checked before use."""
        source = os.fspath(source)
        try:
            adapter = _of_files(lambda name: find_file(source, name, revision).read_bytes())
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ValueError(f"Cannot open {source!r}: its {CONFIG_FILE} is damaged ({error}).") from error
        except safetensors.SafetensorError as error:
            raise ValueError(f"Cannot open {source!r}: its {WEIGHTS_FILE} is damaged ({error}).") from error
        except ValueError as error:
            raise ValueError(f"Cannot open {source!r}: {error}") from error
        return replace(adapter, card_header={**adapter.card_header, **card_header(Path(source).expanduser())})

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write a standard PEFT folder. An adapter that is there stays whole until the new one is.

        Args:
            save_directory: The folder, which is made if need be.
        """
        save_adapter(save_directory, self._files(), self._card)

    def push_to_hub(
        self,
        repo_id: str,
        private: bool | None = None,
        token: str | None = None,
        commit_message: str | None = None,
        revision: str | None = None,
    ) -> Any:
        """Upload the adapter and its card in one commit.

        Args:
            repo_id: The repository, which is made if need be.
            private: Whether it is made private.
            token: The Hub's. None: that of `hf auth login`, or HF_TOKEN.
            commit_message: The commit's title.
            revision: The branch, which is made if need be.
        """
        check_license(self.card_header.get("license"))
        if not is_on_hub(base := public_name(self.config.base_model_name_or_path)):
            warn(f"The base model {base!r} is no Hub id, so others will need `base_model`.")
        public = replace(self, origin=replace(self.origin, base_model_name_or_path=base))
        message = commit_message or "Upload a prompt adapter"
        return upload(repo_id, public._files(), public._card, message, private, token, revision)

    def __reduce__(self) -> tuple[Any, ...]:
        """As its files, which are the same bytes for the same adapter."""
        return _unpickled, (self._files(), tuple(self.results))

    @property
    def facts(self) -> CardFacts:
        return CardFacts(
            record=self,
            settings=self.settings,
            base_model=self.origin.base_model_name_or_path,
            parts=self.parts,
            classes={view: classes.names for view, classes in self.views.items()},
            counts={view: self.counts(view).tolist() for view in self.views},
            images=len(self.image_ids.unique()),
            has_tower=self.tower is not None,
            results=self.results,
        )

    def _card(self, name: str) -> str:
        return render_card(name, self.facts._replace(base_model=self.config.base_model_name_or_path))

    def _files(self) -> dict[str, bytes]:
        values, tensors = self.config.to_dict(), write_parts(self.parts, self.base.width)[1]
        tensors = {SAVED_PREFIX + name: one for name, one in checked_tensors(records_of(self.config), tensors).items()}
        # A setting a line: indenting every token id, as PEFT does, would make the file several times larger.
        lines = [f"  {json.dumps(key)}: {json.dumps(values[key])}" for key in sorted(values)]
        return {
            **(self.tower.files() if self.tower else {}),
            WEIGHTS_FILE: safetensors.torch.save(tensors, metadata={"format": "pt"}),
            CONFIG_FILE: ("{\n" + ",\n".join(lines) + "\n}\n").encode(),
        }


def _parse_config(content: bytes) -> EMPLConfig:
    values = json.loads(content)
    if not isinstance(values, dict) or values.get("peft_type") != "EMPL":
        raise ValueError("it is not a peft-empl adapter.")
    known = {setting.name for setting in fields(EMPLConfig)}  # a later PEFT may add keys of its own
    config = EMPLConfig(**{key: value for key, value in values.items() if key in known})
    if config.base is None:
        raise ValueError(f"its {CONFIG_FILE} was not saved from a model.")
    return config


def _of_files(read: Callable[[str], bytes]) -> Adapter:
    config = _parse_config(read(CONFIG_FILE))
    records = records_of(config)
    tensors = checked_tensors(records, safetensors.torch.load(read(WEIGHTS_FILE)))
    tower = TunedTower.read(read(TOWER_WEIGHTS), records.tower_key) if records.tower_key else None
    return Adapter.read(config, tensors, tower)


def _unpickled(files: dict[str, bytes], results: Sequence[Result]) -> Adapter:
    return replace(_of_files(files.__getitem__), results=results)

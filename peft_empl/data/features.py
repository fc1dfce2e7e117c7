"""Image features. The vision tower is frozen, so an image is encoded once, ever."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import compress, islice
from operator import length_hint
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones import Backbone
from ..backbones.engines import Engine, int8_pays, is_int8
from ..backbones.identity import fingerprint
from ..backbones.layers import Layers
from ..cache import TensorCache, digest
from ..messages import counted, warn
from .images import Header, ImageSource, UnreadableImageError, describe_image, each_image, header_of, open_image

if TYPE_CHECKING:
    from transformers import BaseImageProcessor

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(os.cpu_count() or 1, 8)
#: From this many files on, the cache is worth the time that it takes to hash the vision tower.
MANY_FILES = 32
#: A run that will take longer is told of int8.
LONG_SECONDS = 300

# Part of the cache key: raise it whenever `open_image` starts to return other pixels.
DECODING_VERSION = "2"
# Below float32, a large JPEG is decoded at no less than this many times the model's size. At 1.5 times, the
# cosine with the exact feature fell to 0.992.
DECODING_MARGIN = 4


class WithLabels:
    """For images whose labels are (images,) indices of `classes`, or (images, classes) booleans for tags."""

    labels: Tensor
    classes: Sequence[str]

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def pairs(self) -> tuple[Tensor, ...]:
        """The row and the class of each label."""
        if self.multi_label:
            return self.labels.nonzero(as_tuple=True)
        return torch.arange(len(self.labels)), self.labels

    @property
    def counts(self) -> Tensor:
        return torch.bincount(self.pairs[1], minlength=len(self.classes))


@dataclass(frozen=True, eq=False)
class FeatureSet(WithLabels):
    """Images as all that follows the vision tower sees them."""

    features: Tensor  # (images, size): raw, float32, on the CPU
    ids: Tensor  # (images,): equal for equal content
    #: Empty for images without labels.
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    classes: Sequence[str] = ()
    known_groups: Tensor | None = None

    @property
    def groups(self) -> Tensor:
        """(images,): equal for images that belong together, such as those of one item."""
        return self.ids if self.known_groups is None else self.known_groups

    def __len__(self) -> int:
        return len(self.features)

    def select(self, rows: Tensor) -> "FeatureSet":
        labels = self.labels[rows] if self.classes else self.labels
        return FeatureSet(self.features[rows], self.ids[rows], labels, self.classes, self.groups[rows])

    def without_empty_classes(self) -> "FeatureSet":
        present = self.counts > 0
        labels = self.labels[:, present] if self.multi_label else (present.cumsum(0) - 1)[self.labels]
        return replace(self, labels=labels, classes=list(compress(self.classes, present.tolist())))


class Batch(NamedTuple):
    """The images of a batch that could be read, by their places among all those given, and the others' errors."""

    rows: list[int]
    keys: list[str]
    features: Tensor
    errors: dict[int, UnreadableImageError]


def id_of(key: str) -> int:
    return int(key[:15], 16)


def _are_paths(images: object) -> bool:
    many = images if isinstance(images, list | tuple) else [images]
    return all(isinstance(image, str | os.PathLike) for image in many)


def sources_of(images: object) -> Iterable[ImageSource]:
    """Paths are listed first, so that the length of the run is known."""
    return list(each_image(images)) if _are_paths(images) else each_image(images)


@cache  # once is enough
def _advise_int8() -> None:
    warn(
        f"At this pace, encoding the images takes over {LONG_SECONDS // 60} minutes. On this CPU `--dtype int8` is "
        "faster and nearly as accurate; it needs `pip install 'peft-empl[int8]'`."
    )


class ImageEncoder:
    def __init__(
        self,
        backbone: Backbone,
        image_processor: "BaseImageProcessor",
        layers: Layers | None = None,
        engine: Engine | None = None,
    ) -> None:
        """Without an engine, the model's own forward pass runs."""
        self.backbone, self.engine = backbone, engine
        self.image_processor = image_processor
        self.layers = layers or Layers.of_model(backbone.model.config)
        self._int8_is_faster = int8_pays(backbone.device) and not (engine and is_int8(engine.dtype))

    @property
    def batch_size(self) -> int:
        return 8 if self.backbone.device.type == "cpu" else 64

    @property
    def size(self) -> int:
        return self.backbone.feature_size + self.layers.size

    def pixels(self, image: ImageSource) -> Tensor:
        enough = None
        if self.engine and self.engine.dtype != torch.float32:
            enough = DECODING_MARGIN * self.backbone.model.config.vision_config.image_size
        return self.image_processor(images=[open_image(image, enough)], return_tensors="pt")["pixel_values"][0]

    @torch.no_grad()
    def encode_pixels(self, pixels: list[Tensor]) -> Tensor:
        """Raw float32 features of one batch, on the CPU."""
        with torch.autocast(self.backbone.device.type, enabled=False):
            if self.engine:
                run = self.engine.runner(self.backbone, self.layers.blocks, self.image_processor)
                return run(torch.stack(pixels)).cpu()
            return self.backbone.image_features(torch.stack(pixels), self.layers.blocks).float().cpu()

    def encode(self, images: object) -> Iterator[Tensor]:
        """Batch after batch of features, of anything that `each_image` takes."""
        for batch in self.batches(sources_of(images)):
            for error in batch.errors.values():
                raise error
            yield batch.features

    def batches(self, images: Iterable[ImageSource], cache_all: bool = False) -> Iterator[Batch]:
        """An image that cannot be read costs only its own row. A long list of files is cached, and a stream is not."""
        count = length_hint(images)
        cache = self.cache() if cache_all or (count >= MANY_FILES and _are_paths(images)) else None
        with_more_pages = []

        def load(image: ImageSource) -> tuple[Header, Tensor] | UnreadableImageError:
            """With the image's feature if the cache has it, and else its pixels."""
            try:
                header = header_of(image)
                feature = cache.get(header.cache_key) if cache else None
                tensor = self.pixels(image) if feature is None else feature
            except UnreadableImageError as error:
                return error
            if header.has_more_pages:
                with_more_pages.append(describe_image(image))
            return header, tensor

        seconds = deque([0.0], maxlen=2)  # the first batch through the tower may include its conversion
        for number, batch in enumerate(self.batches_of(load, images)):
            results = dict(enumerate(batch, number * self.batch_size))
            loaded = {row: result for row, result in results.items() if isinstance(result, tuple)}
            errors = {row: result for row, result in results.items() if not isinstance(result, tuple)}
            start = time.perf_counter()
            features = self._features_of(list(loaded.values()), cache)
            seconds.append(time.perf_counter() - start)
            if self._int8_is_faster and min(seconds) * (count / self.batch_size - number) > LONG_SECONDS:
                _advise_int8()
            yield Batch(list(loaded), [header.content_key for header, _ in loaded.values()], features, errors)
        if with_more_pages:
            warn(
                f"Read only the first page or frame of {counted(len(with_more_pages), 'file')} with several, such as "
                f"{min(with_more_pages)}. To use the others, save each as a file of its own."
            )

    def _features_of(self, loaded: list[tuple[Header, Tensor]], cache: TensorCache | None) -> Tensor:
        """From each image's feature or pixels. Copies are encoded once."""
        features, pixels = {}, {}
        for header, tensor in loaded:
            # A copy of the image may have been encoded since this one was read.
            feature = cache.get(header.cache_key) if cache and tensor.ndim > 1 else tensor
            if feature is None or feature.ndim > 1:
                pixels[header.cache_key] = tensor
            else:
                features[header.cache_key] = feature
        for key, feature in zip(pixels, self.encode_pixels(list(pixels.values())) if pixels else (), strict=True):
            features[key] = feature
            if cache:
                cache.put(key, feature)
        rows = [features[header.cache_key] for header, _ in loaded]
        return torch.stack(rows) if rows else torch.empty(0, self.size)

    def batches_of(self, decode: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[list[Result]]:
        """The results in order. Workers decode the next batch while the caller runs the tower on this one."""
        remaining = iter(items)
        with ThreadPoolExecutor(WORKERS) as pool:
            ahead: deque[list[Future[Result]]] = deque()
            while batch := list(islice(remaining, self.batch_size)):
                ahead.append([pool.submit(decode, item) for item in batch])
                if len(ahead) > 1:
                    yield [future.result() for future in ahead.popleft()]
            if ahead:
                yield [future.result() for future in ahead.popleft()]

    def encode_cached(
        self,
        images: Sequence[ImageSource],
        progress: bool = True,
        unreadable: dict[int, UnreadableImageError] | None = None,
    ) -> FeatureSet:
        """Any number of images; only those that the disk cache lacks are encoded.

        With `unreadable`, a row that cannot be read is noted there, and raises no error.
        """
        features = torch.zeros(len(images), self.size)
        ids = torch.zeros(len(images), dtype=torch.long)
        with tqdm(total=len(images), desc="Encoding", unit="image", disable=not progress, delay=1) as bar:
            for batch in self.batches(images, cache_all=True):
                for row, error in batch.errors.items():
                    if unreadable is None:
                        raise error
                    unreadable[row] = error
                features[batch.rows] = batch.features
                ids[batch.rows] = ids.new_tensor(list(map(id_of, batch.keys)))
                bar.update(len(batch.rows) + len(batch.errors))
        return FeatureSet(features, ids)

    def cache(self) -> TensorCache:
        """Its folder's name stands for everything but the image that a feature depends on."""
        processor = self.image_processor
        tower = fingerprint(self.backbone.vision_modules())
        pieces = [
            DECODING_VERSION,
            type(processor).__name__,
            processor.to_json_string(),
            tower,
            str(self.layers.blocks),
            # Engines share no entries, or a result would depend on which had run first.
            f"{self.engine.name} {DECODING_MARGIN}" if self.engine and not self.engine.is_stock else "",
        ]
        return TensorCache("images", digest(pieces))

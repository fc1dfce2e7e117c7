"""Image features. The vision tower is frozen, so an image is encoded once, ever."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, compress, islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones import Backbone
from ..backbones.engines import Engine
from ..backbones.identity import fingerprint
from ..backbones.layers import Layers
from ..cache import TensorCache, digest
from .images import ImageSource, UnreadableImageError, content_key, each_image, open_image

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(os.cpu_count() or 1, 8)
#: From this many files on, the cache is worth the time that it takes to hash the vision tower.
MANY_FILES = 32

# Part of the cache key: raise it whenever `open_image` starts to return other pixels.
DECODING_VERSION = "2"
# In half precision, a large JPEG is decoded at no less than this many times the model's size. At 1.5 times, the
# cosine with the exact feature fell to 0.992.
DECODING_MARGIN = 4


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """Images as all that follows the vision tower sees them."""

    features: Tensor  # (images, size): raw, float32, on the CPU
    ids: Tensor  # (images,): equal for equal content
    #: (images,) indices of `classes`, or (images, classes) booleans. Empty for images without labels.
    labels: Tensor = field(default_factory=lambda: torch.empty(0, dtype=torch.long))
    classes: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.features)

    @property
    def multi_label(self) -> bool:
        return self.labels.ndim == 2

    @property
    def counts(self) -> Tensor:
        return self.labels.sum(0) if self.multi_label else torch.bincount(self.labels, minlength=len(self.classes))

    def select(self, rows: Tensor) -> "FeatureSet":
        return FeatureSet(
            self.features[rows], self.ids[rows], self.labels[rows] if self.classes else self.labels, self.classes
        )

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


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class ImageEncoder:
    def __init__(
        self, backbone: Backbone, image_processor: Any, layers: Layers | None = None, engine: Engine | None = None
    ) -> None:
        """Without an engine, the model's own forward pass runs."""
        self.backbone, self.engine = backbone, engine
        self.image_processor = image_processor
        self.layers = layers or Layers.of_model(backbone.model.config)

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
                return self.engine.runner(self.backbone, self.layers.blocks)(torch.stack(pixels)).cpu()
            return self.backbone.image_features(torch.stack(pixels), self.layers.blocks).float().cpu()

    def encode(self, images: Any) -> Iterator[Tensor]:
        """Batch after batch of features, of anything that `each_image` takes."""
        for batch in self.batches(each_image(images)):
            for error in batch.errors.values():
                raise error
            yield batch.features

    def batches(self, images: Iterable[ImageSource], cache_all: bool = False) -> Iterator[Batch]:
        """An image that cannot be read costs only its own row. Files go through the cache if they are many."""
        remaining = iter(images)
        first = list(islice(remaining, MANY_FILES))
        cache = self.cache() if cache_all or len(first) == MANY_FILES else None

        def load(image: ImageSource) -> tuple[str, Tensor] | UnreadableImageError:
            """The image's key, with its feature if the cache has it, and else its pixels."""
            try:
                key = content_key(image) if cache and (cache_all or isinstance(image, str | os.PathLike)) else ""
                feature = cache.get(key) if cache and key else None
                return key, self.pixels(image) if feature is None else feature
            except UnreadableImageError as error:
                return error

        for number, batch in enumerate(self.batches_of(load, chain(first, remaining))):
            results = dict(enumerate(batch, number * self.batch_size))
            loaded = {row: result for row, result in results.items() if isinstance(result, tuple)}
            pixels = [tensor for _, tensor in loaded.values() if tensor.ndim > 1]
            features = torch.empty(len(loaded), self.size)
            encoded = iter(self.encode_pixels(pixels) if pixels else features[:0])
            for place, (key, tensor) in enumerate(loaded.values()):
                features[place] = next(encoded) if tensor.ndim > 1 else tensor
                if cache and key and tensor.ndim > 1:
                    cache.put(key, features[place])
            errors = {row: result for row, result in results.items() if not isinstance(result, tuple)}
            yield Batch(list(loaded), [key for key, _ in loaded.values()], features, errors)

    def batches_of(self, decode: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[list[Result]]:
        """The results in order. Workers decode the next batch while the caller runs the tower on this one."""
        with ThreadPoolExecutor(WORKERS) as pool:
            ahead: deque[list[Future[Result]]] = deque()
            for batch in _batches(items, self.batch_size):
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
        features, ids = torch.zeros(len(images), self.size), torch.zeros(len(images), dtype=torch.long)
        with tqdm(total=len(images), desc="Encoding", unit="image", disable=not progress, delay=1) as bar:
            for batch in self.batches(images, cache_all=True):
                for row, error in batch.errors.items():
                    if unreadable is None:
                        raise error
                    unreadable[row] = error
                features[batch.rows], ids[batch.rows] = batch.features, ids.new_tensor(list(map(id_of, batch.keys)))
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
            f"{self.engine.name} {DECODING_MARGIN}" if self.engine else "",
        ]
        return TensorCache("images", digest(pieces))

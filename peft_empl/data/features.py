"""Image features. The vision tower is frozen, so an image is encoded once, ever."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import compress, islice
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


class FileBatch(NamedTuple):
    files: list[str]
    features: Tensor
    errors: list[UnreadableImageError]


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

    def encode(self, images: Iterable[ImageSource]) -> Iterator[Tensor]:
        """Batch after batch of features."""
        return map(self.encode_pixels, self.batches_of(self.pixels, each_image(images)))

    def encode_files(self, files: Sequence[str], cached: bool) -> Iterator[FileBatch]:
        """Batch after batch. A file that cannot be read costs only its own answer."""
        cache = self.cache() if cached else None

        def load(file: str) -> tuple[str, str, Tensor] | UnreadableImageError:
            """With the file's feature if the cache has it, and else its pixels."""
            try:
                key = content_key(file) if cache else ""
                feature = cache.get(key) if cache else None
                return file, key, self.pixels(file) if feature is None else feature
            except UnreadableImageError as error:
                return error

        for batch in self.batches_of(load, files):
            loaded = [result for result in batch if isinstance(result, tuple)]
            pixels = [tensor for _, _, tensor in loaded if tensor.ndim > 1]
            features = torch.empty(len(loaded), self.size)
            encoded = iter(self.encode_pixels(pixels) if pixels else features[:0])
            for row, (_, key, tensor) in enumerate(loaded):
                features[row] = next(encoded) if tensor.ndim > 1 else tensor
                if cache and tensor.ndim > 1:
                    cache.put(key, features[row])
            yield FileBatch(
                [file for file, _, _ in loaded], features, [one for one in batch if isinstance(one, OSError)]
            )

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
        cache, features, ids = (
            self.cache(),
            torch.zeros(len(images), self.size),
            torch.zeros(len(images), dtype=torch.long),
        )

        def unless_unreadable(
            read: Callable[[ImageSource], Result], image: ImageSource, rows: list[int]
        ) -> Result | None:
            try:
                return read(image)
            except UnreadableImageError as error:
                if unreadable is None:
                    raise
                unreadable.update(dict.fromkeys(rows, error))
                return None

        missing: dict[str, list[int]] = {}
        for row, image in enumerate(images):
            if key := unless_unreadable(content_key, image, [row]):
                ids[row] = id_of(key)
                if (feature := cache.get(key)) is None:
                    missing.setdefault(key, []).append(row)
                else:
                    features[row] = feature

        def decode(item: tuple[str, ImageSource]) -> tuple[str, Tensor | None]:
            return item[0], unless_unreadable(self.pixels, item[1], missing[item[0]])

        with tqdm(total=len(missing), desc="Encoding", unit="image", disable=not (progress and missing)) as bar:
            for batch in self.batches_of(decode, ((key, images[rows[0]]) for key, rows in missing.items())):
                if pixels := {key: tensor for key, tensor in batch if tensor is not None}:
                    for key, feature in zip(pixels, self.encode_pixels(list(pixels.values())), strict=True):
                        cache.put(key, feature)
                        features[missing[key]] = feature
                bar.update(len(batch))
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

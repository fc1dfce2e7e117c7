"""Image features. The vision tower is frozen, so an image is encoded once, ever."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones import Backbone
from ..backbones.identity import fingerprint
from ..cache import TensorCache, digest
from .images import ImageSource, content_key, open_image

Item = TypeVar("Item")
Result = TypeVar("Result")

WORKERS = min(os.cpu_count() or 1, 8)

# Part of the cache key: raise it whenever `open_image` starts to return other pixels.
DECODING_VERSION = "2"


class Encoded(NamedTuple):
    features: Tensor  # (images, size): raw, float32, on the CPU
    ids: Tensor  # (images,): equal for equal content


def _batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class ImageEncoder:
    def __init__(self, backbone: Backbone, image_processor: Any) -> None:
        self.backbone = backbone
        self.image_processor = image_processor
        self.batch_size = 8 if backbone.device.type == "cpu" else 64

    def pixels(self, image: ImageSource) -> Tensor:
        return self.image_processor(images=[open_image(image)], return_tensors="pt")["pixel_values"][0]

    @torch.no_grad()
    def encode_pixels(self, pixels: list[Tensor]) -> Tensor:
        """Raw float32 features of one batch, on the CPU."""
        with torch.autocast(self.backbone.device.type, enabled=False):
            return self.backbone.image_features(torch.stack(pixels)).float().cpu()

    def encode(self, images: Iterable[ImageSource]) -> Iterator[Tensor]:
        """Batch after batch of features."""
        # A PIL image reads its file lazily, which is not safe in a worker.
        images = (open_image(image) if isinstance(image, Image.Image) else image for image in images)
        return map(self.encode_pixels, self.batches_of(self.pixels, images))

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

    def encode_cached(self, images: Sequence[ImageSource], progress: bool = True) -> Encoded:
        """Any number of images; only those that the disk cache lacks are encoded."""
        cache = self.cache()
        features, ids = torch.empty(len(images), self.backbone.feature_size), []
        missing: dict[str, list[int]] = {}
        for row, image in enumerate(images):
            key = content_key(image)
            ids.append(int(key[:15], 16))
            if (feature := cache.get(key)) is None:
                missing.setdefault(key, []).append(row)
            else:
                features[row] = feature

        with tqdm(total=len(missing), desc="Encoding", unit="image", disable=not (progress and missing)) as bar:
            encoded = chain.from_iterable(self.encode(images[rows[0]] for rows in missing.values()))
            for (key, rows), feature in zip(missing.items(), encoded, strict=True):
                cache.put(key, feature)
                features[rows] = feature
                bar.update()
        return Encoded(features, torch.tensor(ids))

    def cache(self) -> TensorCache:
        """Its folder's name stands for everything but the image that a feature depends on."""
        processor = self.image_processor
        tower = fingerprint(self.backbone.vision_modules())
        pieces = [DECODING_VERSION, type(processor).__name__, processor.to_json_string(), tower]
        return TensorCache("images", digest(pieces))

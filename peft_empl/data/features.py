"""Image features. The vision tower is frozen, so an image is encoded once, ever."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones import Backbone
from ..backbones.identity import fingerprint
from ..cache import TensorCache, digest
from .images import ImageSource, content_key, open_image

Item = TypeVar("Item")

# Part of the cache key: raise it whenever `open_image` starts to return other pixels.
DECODING_VERSION = "1"


class Encoded(NamedTuple):
    features: Tensor  # (images, size): raw, float32, on the CPU
    ids: Tensor  # (images,): equal for equal content


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


class ImageEncoder:
    def __init__(self, backbone: Backbone, image_processor: Any) -> None:
        self.backbone = backbone
        self.image_processor = image_processor
        self.batch_size = 8 if backbone.device.type == "cpu" else 64

    @torch.no_grad()
    def encode(self, images: Sequence[ImageSource]) -> Tensor:
        """Raw float32 features of one batch, on the CPU."""
        pixels = self.image_processor(images=[open_image(image) for image in images], return_tensors="pt")
        with torch.autocast(self.backbone.device.type, enabled=False):
            return self.backbone.image_features(pixels["pixel_values"]).float().cpu()

    def encode_cached(self, images: Sequence[ImageSource], progress: bool = True) -> Encoded:
        """Any number of images; only those that the disk cache lacks are encoded."""
        cache = TensorCache("images", self._fingerprint())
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
            for keys in batches(missing, self.batch_size):
                for key, feature in zip(keys, self.encode([images[missing[key][0]] for key in keys]), strict=True):
                    cache.put(key, feature)
                    features[missing[key]] = feature
                bar.update(len(keys))
        return Encoded(features, torch.tensor(ids))

    def _fingerprint(self) -> str:
        """Everything but the image that a feature depends on."""
        processor = self.image_processor
        tower = fingerprint(self.backbone.vision_modules())
        return digest([DECODING_VERSION, type(processor).__name__, processor.to_json_string(), tower])

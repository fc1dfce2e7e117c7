"""Image features. The vision tower is frozen, so an image is encoded once, ever."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from tqdm.auto import tqdm

from ..backbones import Backbone
from ..cache import TensorCache, digest
from .images import ImageSource, content_key, open_image

Item = TypeVar("Item")

# Part of the cache key: raise it whenever `open_image` starts to return other pixels.
DECODING_VERSION = "1"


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

    def encode_cached(self, images: Sequence[ImageSource], progress: bool = True) -> Tensor:
        """Raw features of any number of images; only those that the disk cache lacks are encoded."""
        cache = TensorCache("images", self._fingerprint())
        keys = [content_key(image) for image in images]
        features = {key: cache.get(key) for key in keys}
        missing = {key: row for row, key in enumerate(keys) if features[key] is None}
        with tqdm(total=len(missing), desc="Encoding", unit="image", disable=not (progress and missing)) as bar:
            for batch in batches(missing, self.batch_size):
                for key, feature in zip(batch, self.encode([images[missing[key]] for key in batch]), strict=True):
                    cache.put(key, feature)
                    features[key] = feature
                bar.update(len(batch))
        return torch.stack([feature for key in keys if (feature := features[key]) is not None])

    def _fingerprint(self) -> str:
        """Everything but the image that a feature depends on."""
        processor = self.image_processor
        pieces: list[Tensor | str] = [DECODING_VERSION, type(processor).__name__, processor.to_json_string()]
        for module in self.backbone.vision_modules():
            pieces += module.state_dict().values()
            pieces += [
                str((layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)))
                for layer in module.modules()
                if isinstance(layer, BaseTunerLayer)
            ]
        return digest(pieces)

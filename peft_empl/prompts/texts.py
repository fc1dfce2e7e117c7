"""Remembered text features, so that a name is encoded once for each prompt."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..backbones import Backbone, TokenIds
from ..backbones.identity import fingerprint, revision_stamp
from ..cache import TensorCache, digest
from ..numerics import precise

MAX_IN_MEMORY = 20_000


class TextCache:
    """In memory, and for an adapter's own classes on the disk too, so that a server starts without a text pass."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self._stamp: object = None
        self._fingerprint: str | None = None
        self._features: dict[tuple[str, TokenIds], Tensor] = {}

    def known_as(self, key: str) -> None:
        """Until the text tower changes, this stands for its weights on the disk, in place of their hash."""
        self._stamp, self._fingerprint, self._features = revision_stamp(self.backbone.text_modules()), key, {}

    @torch.inference_mode(False)
    @torch.no_grad()
    def get(
        self,
        text: str,
        names: Sequence[TokenIds],
        compute: Callable[[Sequence[TokenIds]], Tensor],
        worth_keeping: Callable[[Sequence[TokenIds]], list[bool]],
    ) -> Tensor:
        """(names, size). `text` stands for all that surrounds a name."""
        if self._stamp != (stamp := revision_stamp(self.backbone.text_modules())):
            self._stamp, self._fingerprint, self._features = stamp, None, {}
        elif len(self._features) > MAX_IN_MEMORY:
            self._features = {}
        features, disk = self._features, TensorCache("texts")

        missing = [name for name in dict.fromkeys(names) if (text, name) not in features]
        keys = {name: self._key(text, name) for name, keep in zip(missing, worth_keeping(missing), strict=True) if keep}
        like = precise(self.backbone.token_table.weight[0])
        features |= {(text, name): kept.to(like) for name, key in keys.items() if (kept := disk.get(key)) is not None}
        if missing := [name for name in missing if (text, name) not in features]:
            with torch.autocast(like.device.type, enabled=False):
                features |= {(text, name): feature for name, feature in zip(missing, compute(missing), strict=True)}
            for name in keys.keys() & missing:
                disk.put(keys[name], features[text, name])
        return torch.stack([features[text, name] for name in names])

    def _key(self, text: str, name: TokenIds) -> str:
        self._fingerprint = self._fingerprint or fingerprint(self.backbone.text_modules())
        return digest([self._fingerprint, text, str(name)])

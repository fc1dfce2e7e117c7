"""The text tower with its tokenizer, and what is remembered of its passes and its vocabulary."""

from collections import OrderedDict
from collections.abc import Callable, Container, Sequence
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..backbones import Backbone, SpecialTokens, TokenIds
from ..backbones.encoder import NoTextTowerError, TextState, encode, text_state
from ..backbones.identity import fingerprint, reduced_precision, revision_stamp
from ..backbones.loading import tokenize
from ..cache import TensorCache, digest
from ..numerics import precise, unit
from .names import ClassName

#: From framed token ids and pooled positions to tensors with a row for each text.
TextPass = Callable[[Tensor, Tensor], Sequence[Tensor]]

MAX_FEATURES = 20_000
#: Of kept passes: about 600 SigLIP texts. Beyond it, those that were used longest ago are computed again.
MAX_KEPT_BYTES = 2**30


def run_here(compute: TextPass, ids: Tensor, pooled: Tensor) -> Sequence[Tensor]:
    return compute(ids, pooled)


def mean_over_texts(names: Sequence[ClassName], encode: Callable[[list[TokenIds]], Tensor]) -> Tensor:
    """A row for each class. The mean of several texts keeps their length, or such a class would score low."""
    features = encode([text for name in names for text in name.texts])
    if len(features) == len(names):
        return features
    by_class = features.split([len(name.texts) for name in names])
    return torch.stack([unit(rows.mean(0)) * rows.norm(dim=-1, keepdim=True).mean(0) for rows in by_class])


class TextEncoder:
    def __init__(
        self, backbone: Backbone, special: SpecialTokens, find_tokenizer: Callable[[], PreTrainedTokenizerBase | None]
    ) -> None:
        self.backbone, self.special, self._find_tokenizer = backbone, special, find_tokenizer
        #: For the length of a step, the Trainer replaces this to share out the texts among its processes.
        self.run_pass: Callable[[TextPass, Tensor, Tensor], Sequence[Tensor]] = run_here
        self._projectors: dict[tuple[int, int], Tensor] = {}
        self._stamp: object = None
        self._fingerprint: str | None = None
        self._features: dict[tuple[str, TokenIds], Tensor] = {}
        self._kept: OrderedDict[tuple[int, TokenIds], TextState] = OrderedDict()

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        return self._find_tokenizer()

    def use_tokenizer(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """In place of the one that would be looked up by the base model's name."""
        if vars(self).get("tokenizer") is not tokenizer:
            if not self.backbone.causal and self.special != self.backbone.special_tokens(tokenizer):
                raise ValueError(  # such a tower reads its padding
                    "The adapter ends and pads its texts with other tokens than this tokenizer does. "
                    "Make it with `EMPLConfig(tokenizer=...)`."
                )
            self.tokenizer = tokenizer

    def use_fingerprint(self, known: str | None) -> None:
        """Of the tower as it is now, which spares hashing it."""
        self._check_tower()
        self._fingerprint = known

    def tokenize(self, texts: Sequence[str], opening: bool = False) -> list[TokenIds]:
        if self.tokenizer is None:
            raise ValueError("Reading words needs a tokenizer, and the base model has none.")
        return tokenize(self.tokenizer, texts, opening)

    @property
    def max_tokens(self) -> int:
        return self.backbone.max_text_tokens(self.special)

    def projector(self, vocab_size: int, rank: int) -> Tensor:
        """P = E Eᵀ, onto the subspace in which composable contexts stay. The eigensolver's signs cannot change it."""
        if (vocab_size, rank) not in self._projectors:
            with torch.inference_mode(False), torch.autocast("cpu", enabled=False):  # a training step may use it later
                table = self.backbone.token_table.weight[:vocab_size]  # tokens added later must not change an adapter
                basis = spectrum(table)[1][:rank]
                self._projectors[vocab_size, rank] = basis.T @ basis
        return self._projectors[vocab_size, rank]

    def frozen(self, opening: TokenIds, names: Sequence[TokenIds], on_disk: Container[TokenIds] = ()) -> Tensor:
        """The base model's unit features, (names, size), with fixed words before each name."""

        def compute(new: Sequence[TokenIds]) -> Tensor:
            ids, pooled = self.backbone.frame([(*opening, *name) for name in new], self.special)
            return unit(encode(self.backbone, ids, pooled, self.backbone.token_table))

        return self.remembered(str(opening), names, compute, on_disk)

    @torch.inference_mode(False)
    @torch.no_grad()
    def remembered(
        self,
        prompt: str,
        names: Sequence[TokenIds],
        compute: Callable[[Sequence[TokenIds]], Tensor],
        on_disk: Container[TokenIds],
    ) -> Tensor:
        """(names, size), each computed once. `prompt` stands for all that surrounds a name.

        An adapter's own classes go on the disk too, so that a server starts without a text pass.
        """
        self._check_tower()
        if len(self._features) > MAX_FEATURES:
            self._features = {}
        features, disk, like = self._features, TensorCache("texts"), precise(self.backbone.token_table.weight[0])
        missing = [name for name in dict.fromkeys(names) if (prompt, name) not in features]
        keys = {name: self._key(prompt, name) for name in missing if name in on_disk}
        features |= {(prompt, name): one.to(like) for name, key in keys.items() if (one := disk.get(key)) is not None}
        if missing := [name for name in missing if (prompt, name) not in features]:
            with torch.autocast(like.device.type, enabled=False):
                features |= {(prompt, name): feature for name, feature in zip(missing, compute(missing), strict=True)}
            for name in keys.keys() & missing:
                disk.put(keys[name], features[prompt, name])
        return torch.stack([features[prompt, name] for name in names])

    def kept_pass(self, texts: Sequence[TokenIds], depth: int, keep: bool) -> TextState:
        """The stock pass of whole texts. Training will `keep` it for its next step, and a prediction lets it go."""
        backbone = self.backbone

        def compute(new: Sequence[TokenIds]) -> TextState:
            return text_state(backbone, *backbone.frame(new, self.special), backbone.token_table, depth)

        weights = (weight for module in backbone.text_modules() for weight in module.parameters())
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in weights):
            return compute(texts)
        self._check_tower()
        found = {text: one for text in texts if (one := self._kept.pop((depth, text), None))}
        if missing := [text for text in dict.fromkeys(texts) if text not in found]:
            with torch.inference_mode(False), torch.no_grad():
                for text, *fields in zip(missing, *compute(missing), strict=True):
                    found[text] = TextState(*(field.clone() for field in fields))
        if keep:
            self._kept.update({(depth, text): one for text, one in found.items()})
            held = sum(2 * one.keys.nbytes for one in list(self._kept.values())) if missing else 0
            while held > MAX_KEPT_BYTES:
                held -= 2 * self._kept.popitem(last=False)[1].keys.nbytes
        return _stacked([found[text] for text in texts])

    def release_passes(self) -> None:
        self._kept.clear()

    def _check_tower(self) -> None:
        if self._stamp != (stamp := revision_stamp(self.backbone.text_modules())):
            self._stamp, self._fingerprint, self._features, self._kept = stamp, None, {}, OrderedDict()

    def _key(self, prompt: str, name: TokenIds) -> str:
        if self._fingerprint is None and not self.backbone.text_model.encoder.layers:
            raise NoTextTowerError
        self._fingerprint = tower = self._fingerprint or fingerprint(self.backbone.text_modules())
        return digest([tower, reduced_precision(self.backbone.device), prompt, str((self.special, name))])


def _stacked(passes: Sequence[TextState]) -> TextState:
    """A causal tower's texts differ in length."""
    length = max(len(one.visible) for one in passes)

    def padded(one: TextState) -> TextState:
        if not (gap := length - len(one.visible)):
            return one
        keys, values = (F.pad(tensor, (0, 0, 0, gap)) for tensor in (one.keys, one.values))
        return TextState(one.hidden, keys, values, F.pad(one.visible, (0, gap)))

    return TextState(*map(torch.stack, zip(*map(padded, passes), strict=True)))


def spectrum(table: Tensor) -> tuple[Tensor, Tensor]:
    """Of the vocabulary: the eigenvalues of VᵀV, largest first, and its eigenvectors as rows. Computed once."""
    cache, key = TensorCache("spectra"), digest([table])
    packed = cache.get(key)
    if packed is None:
        gram = sum(rows.T @ rows for rows in (chunk.cpu().double() for chunk in table.detach().split(8192)))
        values, vectors = torch.linalg.eigh(gram)
        packed = torch.cat([values[None], vectors]).flip(1).float().flatten()
        cache.put(key, packed)
    packed = packed.view(-1, table.shape[1])
    return packed[0], packed[1:].T


def rank_for_energy(table: Tensor, energy: float) -> int:
    """How many leading eigenvectors carry this share of the eigenvalues' sum."""
    running = spectrum(table)[0].double().cumsum(0)
    return int((running < energy * running[-1]).sum()) + 1

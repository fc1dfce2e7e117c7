"""One adapter on one model: from class names to text features."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..algebra.contexts import weighted_context
from ..algebra.subspace import projector
from ..backbones import Backbone, TokenIds, backbone_of
from ..backbones.encoder import TextState, encode, encode_state, last_layer
from ..backbones.loading import find_tokenizer, tokenize
from ..objectives.learners import precise, unit
from .config import EMPLConfig
from .layer import EMPLLayer
from .tensors import Tensors

#: From framed token ids and pooled positions to tensors with a row for each text.
TextPass = Callable[[Tensor, Tensor], Sequence[Tensor]]


def run_here(compute: TextPass, ids: Tensor, pooled: Tensor) -> Sequence[Tensor]:
    return compute(ids, pooled)


class Adapter:
    def __init__(self, backbone: Backbone, layer: EMPLLayer, name: str, config: EMPLConfig) -> None:
        self.backbone = backbone
        self.layer = layer
        self.name = name
        self.config = config
        #: Results that are costly to repeat, each under a key that names what it depends on.
        self.memo: dict[Any, Any] = {}
        #: For the length of a step, the Trainer replaces this to share out the texts among its processes.
        self.run_pass: Callable[[TextPass, Tensor, Tensor], Sequence[Tensor]] = run_here

    @cached_property
    def tokenizer(self) -> Any | None:
        return find_tokenizer(self.config.base_model_name_or_path, self.config.revision)

    @cached_property
    @torch.inference_mode(False)  # a later training step must be able to use it
    def projector(self) -> Tensor | None:
        record = self.config.record
        rank = record["projector_rank"]
        # Tokens added later are left out, so that they cannot change the adapter.
        return None if rank is None else projector(self.layer.weight[: record["vocab_size"]], rank)

    @property
    def tensors(self) -> Tensors:
        return self.layer.tensors(self.name)

    @property
    def room(self) -> int:
        """How many tokens are left for a class name."""
        record = self.config.record
        used = len(record["prefix_ids"]) + (self.config.num_virtual_tokens or 0)
        return self.backbone.room(record["special_tokens"]) - used

    def project(self, context: Tensor) -> Tensor:
        with torch.autocast(context.device.type, enabled=False):
            return context if self.projector is None else context @ self.projector.to(context)

    def context(self, view: str | None = None) -> Tensor:
        """P · Σ θ v, (prompts, tokens, width), over all the parts or those of one view."""
        weights = [part["weight"] * (view in (None, part["view"])) for part in self.config.parts]
        if not any(weights):
            return self.context()
        return self.project(weighted_context(precise(self.tensors["empl_context"]), weights))

    def read_names(self, input_ids: Tensor) -> list[TokenIds]:
        """The class name in each row of a tokenizer's output, spelled as it was in training."""
        names = self.backbone.unframe(input_ids, self.config.record["special_tokens"])
        records = [record for part in self.config.parts for record in part["classes"]]
        read = {tuple(typed): tuple(record["token_ids"]) for record in records if (typed := record["typed_ids"])}
        read |= {tuple(record["token_ids"]): tuple(record["token_ids"]) for record in records}
        if self.config.record["keeps_spaces"] and self.tokenizer is not None:
            others = [name for name in names if name not in read]
            texts = [self.tokenizer.decode(name).strip() for name in others]
            read |= zip(others, tokenize(self.tokenizer, texts), strict=True)
        return [read.get(name, name) for name in names]

    def frame(
        self, names: Sequence[TokenIds], prompts: Sequence[int] | None = None, min_length: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The token ids of every name under every prompt, name by name, and where each row is pooled."""
        prompts = range(self.config.num_prompts) if prompts is None else prompts
        room = self.room
        texts = [self._text(name[:room], prompt) for name in names for prompt in prompts]
        return self.backbone.frame(texts, self.config.record["special_tokens"], min_length)

    def features(self, names: Sequence[TokenIds], context: Tensor, prompts: Sequence[int] | None = None) -> Tensor:
        """Unit features, (names, prompts, size)."""
        compute = partial(encode, self.backbone, embed=partial(self.layer.embed, context=context))
        (features,) = self.run_pass(lambda *texts: [compute(*texts)], *self.frame(names, prompts))
        return unit(features).unflatten(0, (len(names), -1))

    def state(self, names: Sequence[TokenIds], context: Tensor, prompts: Sequence[int] | None = None) -> TextState:
        """The same pass, stopped before the last layer."""
        compute = partial(encode_state, self.backbone, embed=partial(self.layer.embed, context=context))
        return TextState(*self.run_pass(compute, *self.frame(names, prompts)))

    def finish(self, state: TextState, num_prompts: int) -> Tensor:
        """Unit features, (..., names, prompts, size), of a state."""
        return unit(last_layer(self.backbone, state)).unflatten(-2, (-1, num_prompts))

    @torch.no_grad()
    def frozen_features(self, names: Sequence[TokenIds], opening: Sequence[int]) -> Tensor:
        """Unit features, (names, 1, size), of the base model: fixed words stand where the context would."""
        special = self.config.record["special_tokens"]
        texts = [(*opening, *name)[: self.backbone.room(special)] for name in names]
        return unit(encode(self.backbone, *self.backbone.frame(texts, special), self.layer.base_layer))[:, None]

    def _text(self, name: TokenIds, prompt: int) -> TokenIds:
        length, position = self.config.num_virtual_tokens or 0, self.config.class_position
        if position == "mixed":  # as in ProDA: a quarter at the front, a quarter in the middle, the rest at the end
            quarter = self.config.num_prompts // 4
            position = "front" if prompt < quarter else "middle" if prompt < 2 * quarter else "end"
        before = {"front": 0, "middle": length // 2, "end": length}[position]
        context = [-1 - (prompt * length + token) for token in range(length)]
        return (*self.config.record["prefix_ids"], *context[:before], *name, *context[before:])


def active_adapter(model: Any) -> Adapter:
    layer = backbone_of(model).token_embedding
    if not isinstance(layer, EMPLLayer) or layer.active is None:
        raise ValueError("The model has no active prompt adapter; add one with `get_peft_model(model, EMPLConfig())`.")
    return layer.active

"""One adapter on one base model: from class names to text features."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..backbones import Backbone, TokenIds
from ..backbones.encoder import TextState, embed, encode, encode_state, frozen_features, last_layer
from ..backbones.identity import kept_response, response, responses_agree, revision_stamp
from ..backbones.layers import Layers
from ..backbones.loading import find_tokenizer
from ..cache import digest
from ..numerics import precise, unit
from ..prompts.contexts import weighted_context
from ..prompts.subspace import projector
from ..prompts.texts import TextCache
from ..settings import Settings
from .state import AdapterState

#: From framed token ids and pooled positions to tensors with a row for each text.
TextPass = Callable[[Tensor, Tensor], Sequence[Tensor]]


def run_here(compute: TextPass, ids: Tensor, pooled: Tensor) -> Sequence[Tensor]:
    return compute(ids, pooled)


class Adapter:
    def __init__(self, backbone: Backbone, state: AdapterState | None = None) -> None:
        """Only a subclass that keeps the state elsewhere may omit it."""
        self.backbone = backbone
        self.texts = TextCache(backbone)
        #: For the length of a step, the Trainer replaces this to share out the texts among its processes.
        self.run_pass: Callable[[TextPass, Tensor, Tensor], Sequence[Tensor]] = run_here
        self._state = state
        self._projectors: dict[int | None, Tensor] = {}
        self._response: tuple[object, tuple[float, ...]] = (None, ())
        self._files: tuple[object, str] = (None, "")

    @property
    def state(self) -> AdapterState:
        assert self._state is not None
        return self._state

    def store(self, state: AdapterState) -> None:
        """Replace what the adapter knows."""
        self._state = state

    @property
    def settings(self) -> Settings:
        return self.state.settings

    @cached_property
    def tokenizer(self) -> Any | None:
        return find_tokenizer(self.state.origin.base_model_name_or_path, self.state.origin.revision)

    def use_tokenizer(self, tokenizer: Any) -> None:
        """In place of the one that would be looked up by the base model's name."""
        if vars(self).get("tokenizer") is not tokenizer:
            recorded, actual = self.state.base.special_tokens, self.backbone.special_tokens(tokenizer)
            if not self.backbone.causal and recorded != actual:  # such a tower reads its padding
                raise ValueError(
                    "The adapter ends and pads its texts with other tokens than this tokenizer does. "
                    "Make it with `EMPLConfig(tokenizer=...)`."
                )
            self.tokenizer = tokenizer

    @property
    def layers(self) -> Layers:
        """The earlier layers that an image's raw feature includes."""
        return self.state.layers if self.state.layers.size else Layers.of_model(self.backbone.model.config)

    @property
    def room(self) -> int:
        """How many tokens are left for a class name."""
        base = self.state.base
        return self.backbone.room(base.special_tokens) - len(base.prefix_ids) - self.state.contexts.shape[2]

    @property
    def projector(self) -> Tensor | None:
        base = self.state.base
        if base.projector_rank is not None and base.projector_rank not in self._projectors:
            # Tokens added later are left out, so that they cannot change the adapter.
            table = self.backbone.token_table.weight[: base.vocab_size]
            with torch.inference_mode(False):  # a later training step must be able to use it
                self._projectors[base.projector_rank] = projector(table, base.projector_rank)
        return self._projectors.get(base.projector_rank)

    def project(self, context: Tensor) -> Tensor:
        with torch.autocast(context.device.type, enabled=False):
            return context if self.projector is None else context @ self.projector.to(context)

    def context(self, view: str | None = None) -> Tensor:
        """P · Σ θ v, (prompts, tokens, width), over all the parts or those of one view."""
        state = self.state
        weights = [part.weight * (view in (None, part.view)) for part in state.parts]
        if not any(weights):
            return self.context()
        return self.project(weighted_context(precise(state.contexts), weights).to(self.backbone.device))

    def spells(self, context: Tensor, opening: TokenIds) -> bool:
        """Whether the context is still just these words before the name, so that its text is the frozen one."""
        prefix = self.state.base.prefix_ids
        words = self.backbone.token_table.weight[list(opening[len(prefix) :])].to(context)
        in_place = self.settings.class_position == "end" and opening[: len(prefix)] == prefix
        return in_place and words.shape == context.shape[1:] and bool((context - words).abs().max() < 1e-6)

    def frame(
        self, names: Sequence[TokenIds], prompts: Sequence[int] | None = None, min_length: int = 0
    ) -> tuple[Tensor, Tensor]:
        """The token ids of every name under every prompt, name by name, and where each row is pooled."""
        around = [self._around(prompt) for prompt in prompts or range(self.settings.num_prompts)]
        room = self.room
        texts = [(*before, *name[:room], *after) for name in names for before, after in around]
        return self.backbone.frame(texts, self.state.base.special_tokens, min_length)

    def features(self, names: Sequence[TokenIds], context: Tensor, prompts: Sequence[int] | None = None) -> Tensor:
        """Unit features, (names, prompts, size)."""
        compute = partial(encode, self.backbone, embed=partial(embed, self.backbone.token_table, context))
        (features,) = self.run_pass(lambda *texts: [compute(*texts)], *self.frame(names, prompts))
        return unit(features).unflatten(0, (len(names), -1))

    def text_state(self, names: Sequence[TokenIds], context: Tensor, prompts: Sequence[int] | None = None) -> TextState:
        """The same pass, stopped before the last layer."""
        compute = partial(encode_state, self.backbone, embed=partial(embed, self.backbone.token_table, context))
        return TextState(*self.run_pass(compute, *self.frame(names, prompts)))

    def finish(self, state: TextState, num_prompts: int) -> Tensor:
        """Unit features, (..., names, prompts, size), of a state."""
        return unit(last_layer(self.backbone, state)).unflatten(-2, (-1, num_prompts))

    def tuned_features(self, names: Sequence[TokenIds], context: Tensor) -> Tensor:
        """(names, size): the mean over the prompts, remembered and without a gradient."""
        around = [self._around(prompt) for prompt in range(len(context))]
        text = digest([context, str((around, self.state.base.special_tokens))])
        return self.texts.get(text, names, lambda new: self.features(new, context).mean(1), self._is_own)

    def frozen_features(self, names: Sequence[TokenIds], opening: TokenIds) -> Tensor:
        """The same for the base model, with fixed words before each name."""
        special = self.state.base.special_tokens

        def compute(new: Sequence[TokenIds]) -> Tensor:
            return frozen_features(self.backbone, [(*opening, *name) for name in new], special)

        return self.texts.get(str((opening, special)), names, compute, self._is_own)

    def known_as(self, files: str) -> None:
        """Until a tower changes, this stamp of its files stands for its weights in the cache."""
        # With the probe in the key, an entry also shows that this text tower once passed the adapter's check.
        self.texts.known_as(f"{files} {self.state.base.text_probe}")
        self._files = (revision_stamp(self.backbone.vision_modules()), files)

    def response(self) -> tuple[float, ...]:
        if self._response[0] != (stamp := revision_stamp(self.backbone.vision_modules())):
            as_loaded, files = self._files
            found = kept_response(self.backbone, files) if stamp == as_loaded else response(self.backbone)
            self._response = (stamp, found)
        return self._response[1]

    def check_fresh(self) -> None:
        recorded = {evidence.response for evidence in self.state.evidence}
        if not all(responses_agree(one, self.response()) for one in recorded):
            raise ValueError(
                "The vision tower has changed since the adapter's class statistics were measured. "
                "Train a new adapter on it, or score with `prompt_only`."
            )

    def _is_own(self, names: Sequence[TokenIds]) -> list[bool]:
        views = self.state.views.values()
        return [any(name in classes.by_tokens for classes in views) for name in names]

    def _around(self, prompt: int) -> tuple[TokenIds, TokenIds]:
        """The ids before and after a name. Id −1−i stands for the i-th context token."""
        state = self.state
        length, position = state.contexts.shape[2], state.settings.class_position
        if position == "mixed":  # as in ProDA: a quarter at the front, a quarter in the middle, the rest at the end
            quarter = state.settings.num_prompts // 4
            position = "front" if prompt < quarter else "middle" if prompt < 2 * quarter else "end"
        before = {"front": 0, "middle": length // 2, "end": length}[position]
        context = tuple(-1 - (prompt * length + token) for token in range(length))
        return (*state.base.prefix_ids, *context[:before]), context[before:]

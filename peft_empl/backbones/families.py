"""CLIP and SigLIP."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.clip.modeling_clip import CLIPAttention, CLIPOutput
from transformers.models.siglip.modeling_siglip import SiglipAttention, SiglipOutput

from .base import Backbone, ImageTower, SpecialTokens

# The configs of OpenAI's checkpoints give 2 as the end token. Their real start and end tokens close the vocabulary.
LEGACY_END_TOKEN = 2
# Its config gives a padding token that its tokenizer does not use.
SIGLIP_2_VOCABULARY = 256_000


@dataclass
class ClipTrainingOutput(CLIPOutput):
    loss_terms: dict[str, Tensor] | None = None


class ClipTower(ImageTower):
    def __init__(self, model: PreTrainedModel, blocks: Sequence[int]) -> None:
        super().__init__(model, blocks)
        self.projection = model.visual_projection

    def embed(self, pixel_values: Tensor) -> Tensor:
        return self.vision.pre_layrnorm(super().embed(pixel_values))

    def last_block(self, tokens: Tensor) -> Tensor:
        """For the class token alone."""
        layer = self.vision.encoder.layers[-1]
        attention, normed = layer.self_attn, layer.layer_norm1(tokens)
        projected = attention.q_proj(normed[:, :1]), attention.k_proj(normed), attention.v_proj(normed)
        query, keys, values = (one.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2) for one in projected)
        attended = (query * attention.scale @ keys.transpose(2, 3)).softmax(-1) @ values
        first = tokens[:, :1] + attention.out_proj(attended.transpose(1, 2).flatten(2))
        return first + layer.mlp(layer.layer_norm2(first))

    def pool(self, tokens: Tensor) -> Tensor:
        return self.projection(self.vision.post_layernorm(tokens[:, 0]))


class ClipBackbone(Backbone):
    model_types = ("clip", "clip_text_model")
    output_class = ClipTrainingOutput
    attention_class = CLIPAttention
    tower_class = ClipTower
    causal = True

    def special_tokens(self, tokenizer: PreTrainedTokenizerBase | None) -> SpecialTokens:
        config = self.text_model.config
        if tokenizer is not None:
            start, end, pad = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id
        elif config.eos_token_id == LEGACY_END_TOKEN:
            start, end, pad = config.vocab_size - 2, config.vocab_size - 1, None
        else:
            start, end, pad = config.bos_token_id, config.eos_token_id, config.pad_token_id
        return SpecialTokens(start, end, end if pad is None else pad)

    def project(self, pooled: Tensor) -> Tensor:
        # A bare CLIPTextModel has no projection.
        return self.model.text_projection(pooled) if hasattr(self.model, "text_projection") else pooled

    @property
    def feature_size(self) -> int:
        return self.model.config.projection_dim

    def project_image(self, pooled: Tensor) -> Tensor:
        return self.model.visual_projection(pooled)

    def vision_modules(self) -> list[nn.Module]:
        return [self.model.vision_model, self.model.visual_projection]

    def text_modules(self) -> list[nn.Module]:
        return super().text_modules() + ([self.model.text_projection] if hasattr(self.model, "text_projection") else [])


@dataclass
class SiglipTrainingOutput(SiglipOutput):
    loss_terms: dict[str, Tensor] | None = None


class SiglipBackbone(Backbone):
    """SigLIP, and the fixed-resolution checkpoints of SigLIP 2. The text tower must see every position, unmasked."""

    model_types = ("siglip", "siglip_text_model")
    output_class = SiglipTrainingOutput
    attention_class = SiglipAttention
    causal = False

    def special_tokens(self, tokenizer: PreTrainedTokenizerBase | None) -> SpecialTokens:
        if tokenizer is not None:
            return SpecialTokens(None, tokenizer.eos_token_id, tokenizer.pad_token_id)
        # The config's `eos_token_id` is CLIP's. SigLIP ends a text with its padding token.
        if self.text_model.config.vocab_size >= SIGLIP_2_VOCABULARY:
            raise ValueError("SigLIP 2 needs its tokenizer, for the padding: pass `EMPLConfig(tokenizer=...)`.")
        pad = self.text_model.config.pad_token_id
        return SpecialTokens(None, pad, pad)

    def project(self, pooled: Tensor) -> Tensor:
        return self.text_model.head(pooled)

    def pooler_output(self, pooled: Tensor) -> Tensor:
        return self.project(pooled)

    @property
    def logit_bias(self) -> float:
        return self.model.logit_bias.item()

    @property
    def feature_size(self) -> int:
        return self.text_model.head.out_features

"""All that differs between model families. A new family is one `Backbone` subclass, listed in `FAMILIES`."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.clip.modeling_clip import CLIPAttention, CLIPOutput
from transformers.models.siglip.modeling_siglip import SiglipAttention, SiglipOutput

from .base import Backbone, ImageTower, SpecialTokens, TokenId, TokenIds

__all__ = ["Backbone", "SpecialTokens", "TokenId", "TokenIds", "backbone_of", "check_whole", "family_of"]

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


FAMILIES: list[type[Backbone]] = [ClipBackbone, SiglipBackbone]


def family_of(config: PreTrainedConfig) -> type[Backbone]:
    model_type = getattr(config, "model_type", None)
    for family in FAMILIES:
        if model_type in family.model_types:
            return family
    raise ValueError(f"peft-empl works with CLIP and SigLIP models, not with a model of type {model_type!r}.")


def backbone_of(model: PreTrainedModel) -> Backbone:
    """The backbone of a dual or text model, bare or wrapped by PEFT."""
    bare: nn.Module = model.get_base_model() if hasattr(model, "get_base_model") else model
    backbone = family_of(getattr(bare, "config", None))(bare)
    if not hasattr(backbone.text_model, "embeddings"):
        raise ValueError(f"A {type(bare).__name__} has no text tower; load the base model with `AutoModel`.")
    return backbone


def check_whole(model: PreTrainedModel) -> None:
    """Prompts are computed from the tower's own weights, and a base model is recognised by them."""
    if getattr(model, "is_quantized", False) or getattr(model.config, "quantization_config", None):
        raise ValueError("The base model is quantised; load it in float32, bfloat16 or float16.")
    places = set(map(str, getattr(model, "hf_device_map", {}).values()))
    if len(places) > 1 or "disk" in places or any(weight.is_meta for weight in model.parameters()):
        raise ValueError("The base model is offloaded or spread over devices; load it whole on one device.")

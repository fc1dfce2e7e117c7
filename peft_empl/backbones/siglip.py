from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers.models.siglip.modeling_siglip import SiglipAttention, SiglipOutput

from .base import Backbone, SpecialTokens
from .tower import ImageTower, attend_once

# Its config gives a padding token that its tokenizer does not use.
SIGLIP_2_VOCABULARY = 256_000


@dataclass
class SiglipTrainingOutput(SiglipOutput):
    loss_terms: dict[str, Tensor] | None = None


class SiglipTower(ImageTower):
    def pool(self, tokens: Tensor) -> Tensor:
        # In bfloat16, torch's own `MultiheadAttention` takes as long here as all the blocks together.
        head, tokens = self.vision.head, self.vision.post_layernorm(tokens)
        attention = head.attention
        weights, biases = attention.in_proj_weight.chunk(3), attention.in_proj_bias.chunk(3)
        query, keys, values = map(F.linear, (head.probe, tokens, tokens), weights, biases)
        pooled = attention.out_proj(attend_once(query, keys, values, attention.num_heads))[:, 0]
        return pooled + head.mlp(head.layernorm(pooled))


class SiglipBackbone(Backbone):
    """SigLIP, and the fixed-resolution checkpoints of SigLIP 2. The text tower must see every position, unmasked."""

    model_types = ("siglip", "siglip_text_model")
    output_class = SiglipTrainingOutput
    attention_class = SiglipAttention
    tower_class = SiglipTower
    causal = False

    def special_tokens(self, tokenizer: Any | None) -> SpecialTokens:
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

    def features_of_pooler_output(self, pooler_output: Tensor) -> Tensor:
        return pooler_output

    @property
    def logit_bias(self) -> float:
        return self.model.logit_bias.item()

    @property
    def feature_size(self) -> int:
        return self.text_model.head.out_features

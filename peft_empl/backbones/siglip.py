from dataclasses import dataclass

from torch import Tensor
from transformers import PreTrainedTokenizerBase
from transformers.models.siglip.modeling_siglip import SiglipAttention, SiglipOutput

from .base import Backbone, SpecialTokens
from .tower import ImageTower

# Its config gives a padding token that its tokenizer does not use.
SIGLIP_2_VOCABULARY = 256_000


@dataclass
class SiglipTrainingOutput(SiglipOutput):
    loss_terms: dict[str, Tensor] | None = None


class SiglipTower(ImageTower):
    def pool(self, tokens: Tensor) -> Tensor:
        """Attention of one fixed query. Its projections commute with the sums, so no token needs a key or a value."""
        head, tokens = self.vision.head, self.vision.post_layernorm(tokens)
        attention = head.attention
        to_query, to_key, to_value = attention.in_proj_weight.unflatten(0, (3, attention.num_heads, -1))
        query_bias, _, value_bias = attention.in_proj_bias.unflatten(0, (3, attention.num_heads, 1, -1))
        query = (head.probe @ to_query.transpose(1, 2) + query_bias) * attention.head_dim**-0.5
        weights = (tokens @ (query @ to_key)[:, 0].T).softmax(1)  # the key's bias adds the same to every score
        attended = (weights.transpose(1, 2) @ tokens).transpose(0, 1) @ to_value.transpose(1, 2) + value_bias
        pooled = attention.out_proj(attended.transpose(0, 1).flatten(1))
        return pooled + head.mlp(head.layernorm(pooled))


class SiglipBackbone(Backbone):
    """SigLIP, and the fixed-resolution checkpoints of SigLIP 2. The text tower must see every position, unmasked."""

    model_types = ("siglip", "siglip_text_model")
    output_class = SiglipTrainingOutput
    attention_class = SiglipAttention
    tower_class = SiglipTower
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

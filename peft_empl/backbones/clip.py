from typing import Any

from torch import Tensor, nn
from transformers.models.clip.modeling_clip import CLIPAttention, CLIPOutput

from .base import Backbone, SpecialTokens

# The configs of OpenAI's checkpoints give 2 as the end token. Their real start and end tokens close the vocabulary.
LEGACY_END_TOKEN = 2


class ClipBackbone(Backbone):
    model_types = ("clip", "clip_text_model")
    output_class = CLIPOutput
    attention_class = CLIPAttention
    causal = True

    def special_tokens(self, tokenizer: Any | None) -> SpecialTokens:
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

    def features_of_pooler_output(self, pooler_output: Tensor) -> Tensor:
        return self.project(pooler_output)

    @property
    def logit_bias(self) -> float:
        return 0.0

    @property
    def feature_size(self) -> int:
        return self.model.config.projection_dim

    def project_image(self, pooled: Tensor) -> Tensor:
        return self.model.visual_projection(pooled)

    def vision_modules(self) -> list[nn.Module]:
        return [self.model.vision_model, self.model.visual_projection]

    def text_modules(self) -> list[nn.Module]:
        return super().text_modules() + ([self.model.text_projection] if hasattr(self.model, "text_projection") else [])

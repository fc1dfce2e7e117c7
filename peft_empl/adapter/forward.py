"""The `forward` of an adapted model. It replaces the stock one, not hooks it, to skip the stock text pass."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..backbones import Backbone, TokenIds
from ..objectives.learners import unit
from .loss import training_step
from .scoring import Scorer

STOCK_OUTPUTS = ("return_loss", "output_hidden_states", "output_attentions")
TEMPLATE_TOKENS = 3


def install(backbone: Backbone) -> None:
    backbone.text_model.forward = partial(text_forward, backbone, backbone.text_model.forward)
    if backbone.is_dual:
        backbone.model.forward = partial(dual_forward, backbone, backbone.model.forward)


def uninstall(backbone: Backbone) -> None:
    for module in {backbone.text_model, backbone.model}:
        if getattr(module.forward, "func", None) in (text_forward, dual_forward):
            module.forward = module.forward.args[1]


def dual_forward(
    backbone: Backbone,
    stock: Callable[..., Any],
    input_ids: Tensor | None = None,
    pixel_values: Tensor | None = None,
    attention_mask: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    image_embeds: Tensor | None = None,
    prompt_only: bool = False,
    loss_only: bool = False,
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    """Each row of `input_ids` is a bare class name. Raw `image_embeds` may stand in for `pixel_values`."""
    adapter = backbone.token_embedding.active
    inputs = {"input_ids": input_ids, "pixel_values": pixel_values, "attention_mask": attention_mask, **options}
    if adapter is None:
        output = stock(**inputs, return_dict=True)
        if labels is not None:
            output = backbone.output_class(**{**output, "loss": F.cross_entropy(output.logits_per_image, labels)})
        return output.to_tuple() if return_dict is False else output

    if input_ids is None or (pixel_values is None and image_embeds is None):
        raise ValueError("Pass the class names as `input_ids` and the images as `pixel_values`.")
    names = adapter.read_names(input_ids)
    if image_embeds is None:
        assert pixel_values is not None
        resizing = {key: options[key] for key in options.keys() & {"interpolate_pos_encoding"}}
        image_embeds = backbone.image_features(pixel_values, **resizing)

    fields = dict(stock(**inputs, return_dict=True)) if any(map(options.get, STOCK_OUTPUTS)) else {}
    scorer = Scorer(adapter, names, samples=None if labels is None else 0)
    if labels is None:
        _warn_of_template(names, adapter.config)
    else:
        step = training_step(adapter, image_embeds, names, labels)
        if loss_only:
            return {"loss": step.loss, **step.terms}
        fields["loss"] = step.loss
        with torch.no_grad():  # the logits are for show: a second graph would double the step's cost
            scorer.features = scorer.features if step.features is None else step.features

    logits = scorer(image_embeds, prompt_only)
    fields |= {"logits_per_image": logits, "logits_per_text": logits.T, "image_embeds": unit(image_embeds)}
    output = backbone.output_class(**{**fields, "text_embeds": scorer.features.mean(1)})
    return output.to_tuple() if return_dict is False else output


def text_forward(
    backbone: Backbone,
    stock: Callable[..., Any],
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    """The stock tower on the prompted texts. Input padded to full length, as diffusion models need, stays that long."""
    adapter = backbone.token_embedding.active
    if adapter is None or input_ids is None:
        output = stock(input_ids, attention_mask, position_ids, return_dict=True, **options)
        return output.to_tuple() if return_dict is False else output

    names = adapter.read_names(input_ids)
    ids, pooled = adapter.frame(names, min_length=input_ids.shape[-1])
    up_to_end = torch.arange(ids.shape[1], device=ids.device) <= pooled[:, None]
    mask = up_to_end.long() if backbone.causal and attention_mask is not None else None
    output = stock(ids, mask, None, return_dict=True, **options)
    if backbone.causal:  # the stock model may pool at the largest id, which an added token takes from the end token
        output.pooler_output = output.last_hidden_state[torch.arange(len(ids)), pooled]

    if adapter.config.num_prompts > 1:
        # With these weights the mean points the same way as the mean of the unit features.
        lengths = backbone.features_of_pooler_output(output.pooler_output).norm(dim=-1).view(len(names), -1)
        weights = F.normalize(1 / lengths, p=1)
        output = type(output)(**{key: _mean_over_prompts(value, weights) for key, value in output.items()})
    return output.to_tuple() if return_dict is False else output


def _mean_over_prompts(value: Any, weights: Tensor) -> Any:
    if isinstance(value, tuple):
        return tuple(_mean_over_prompts(item, weights) for item in value)
    return torch.einsum("np,np...->n...", weights.to(value.dtype), value.unflatten(0, weights.shape))


def _warn_of_template(names: Sequence[TokenIds], config: Any) -> None:
    trained = {tuple(record["token_ids"]) for part in config.parts for record in part["classes"]}
    openings = {name[:TEMPLATE_TOKENS] for name in names}
    if len(set(names)) > 1 and len(openings) == 1 and not trained.intersection(names):
        warnings.warn(
            "All the texts begin with the same words, but the adapter supplies its own: pass bare class names. "
            'In a pipeline, set hypothesis_template="{}".',
            stacklevel=2,
        )

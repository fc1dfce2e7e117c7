"""The `forward` of an adapted model. It replaces the stock one, not hooks it, to skip the stock text pass."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.loss import training_step
from ..adapter.model import Adapter
from ..adapter.naming import names_in
from ..adapter.prediction import Scoring, has_pooled_only, head_of, warn_of_ties
from ..adapter.views import view_of
from ..backbones import Backbone, TokenIds
from ..numerics import unit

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
    view: str | None = None,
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
    names, state = names_in(adapter, input_ids), adapter.state
    tokens, fields = [name.token_ids for name in names], {}
    if image_embeds is None:
        assert pixel_values is not None
        resizing = {key: options[key] for key in options.keys() & {"interpolate_pos_encoding"}}
        image_embeds, fields["vision_model_output"] = backbone.image_pass(pixel_values, state.layers.blocks, **resizing)
    pooled_only = has_pooled_only(adapter, image_embeds)
    if any(map(options.get, STOCK_OUTPUTS)):
        fields = dict(stock(**inputs, return_dict=True))

    texts = None
    if labels is None:
        _warn_of_template(adapter, tokens)
        warn_of_ties(adapter, names)
    else:
        step = training_step(adapter, image_embeds, tokens, labels, view)
        if loss_only:
            return {"loss": step.loss, **step.terms}
        fields["loss"], texts = step.loss, step.features
    # With labels the logits are for show: a second graph would double the step's cost.
    with torch.set_grad_enabled(torch.is_grad_enabled() and labels is None):
        context = adapter.context((view or view_of(state, names)) if state.separate_views else None)
        texts = adapter.features(tokens, context) if texts is None else texts

    scoring = Scoring(prompt_only, None if labels is None else 0, view, pooled_only, differentiable=True)
    logits = head_of(adapter, names, scoring, texts.mean(1))(image_embeds)
    fields |= {"logits_per_image": logits, "logits_per_text": logits.T, "text_embeds": texts.mean(1)}
    output = backbone.output_class(**{**fields, "image_embeds": unit(image_embeds[:, : backbone.feature_size])})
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

    names = [name.token_ids for name in names_in(adapter, input_ids)]
    ids, pooled = adapter.frame(names, min_length=input_ids.shape[-1])
    up_to_end = torch.arange(ids.shape[1], device=ids.device) <= pooled[:, None]
    mask = up_to_end.long() if backbone.causal and attention_mask is not None else None
    output = stock(ids, mask, None, return_dict=True, **options)
    if backbone.causal:  # the stock model may pool at the largest id, which an added token takes from the end token
        output.pooler_output = output.last_hidden_state[torch.arange(len(ids)), pooled]

    if adapter.settings.num_prompts > 1:
        # With these weights the mean points the same way as the mean of the unit features.
        lengths = backbone.features_of_pooler_output(output.pooler_output).norm(dim=-1).view(len(names), -1)
        weights = F.normalize(1 / lengths, p=1)
        output = type(output)(**{key: _mean_over_prompts(value, weights) for key, value in output.items()})
    return output.to_tuple() if return_dict is False else output


def _mean_over_prompts(value: Any, weights: Tensor) -> Any:
    if isinstance(value, tuple):
        return tuple(_mean_over_prompts(item, weights) for item in value)
    return torch.einsum("np,np...->n...", weights.to(value.dtype), value.unflatten(0, weights.shape))


def _warn_of_template(adapter: Adapter, names: Sequence[TokenIds]) -> None:
    trained = {name.token_ids for part in adapter.state.parts for name in part.classes}
    openings = {name[:TEMPLATE_TOKENS] for name in names}
    if len(set(names)) > 1 and len(openings) == 1 and not trained.intersection(names):
        warnings.warn(
            "All the texts begin with the same words, but the adapter supplies its own: pass bare class names. "
            'In a pipeline, set hypothesis_template="{}".',
            stacklevel=2,
        )

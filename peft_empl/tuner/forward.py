"""The `forward` of an adapted model. It replaces the stock one, not hooks it, to skip the stock text pass."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..adapter.model import AdaptedModel, Scoring, step_loss
from ..backbones import Backbone
from ..numerics import unit
from ..prompts.names import ClassName

STOCK_OUTPUTS = ("return_loss", "output_hidden_states", "output_attentions")
TEMPLATE_TOKENS = 3


class Losses(dict[str, Tensor]):
    """What `loss_only` returns: "loss", and each term by its name."""

    @property
    def loss(self) -> Tensor:
        return self["loss"]

    @property
    def loss_terms(self) -> dict[str, Tensor]:
        return {name: term for name, term in self.items() if name != "loss"}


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
    label_smoothing: float = 0.0,
    class_names: Sequence[ClassName] | None = None,
    return_dict: bool | None = None,
    **options: Any,
) -> Any:
    """Each row of `input_ids` is a bare class name. Raw `image_embeds` may stand in for `pixel_values`.

    The Trainer passes `class_names` in place of `input_ids`: token ids could not tell all its classes apart.
    """
    model = backbone.token_embedding.active
    inputs = {"input_ids": input_ids, "pixel_values": pixel_values, "attention_mask": attention_mask, **options}
    if model is None:
        output = stock(**inputs, return_dict=True)
        if labels is not None:
            output = type(output)(**{**output, "loss": F.cross_entropy(output.logits_per_image, labels)})
        return output.to_tuple() if return_dict is False else output

    names, fields = class_names if input_ids is None else _names_in(model, input_ids), dict[str, Any]()
    if image_embeds is None and pixel_values is not None:
        resizing = {key: options[key] for key in options.keys() & {"interpolate_pos_encoding"}}
        blocks = model.adapter.layers.blocks
        image_embeds, fields["vision_model_output"] = backbone.image_pass(pixel_values, blocks, **resizing)
    if names is None or image_embeds is None:
        raise ValueError("Pass the class names as `input_ids` and the images as `pixel_values`.")
    scoring = Scoring(prompt_only, None if labels is None else 0, view, model.has_pooled_only(image_embeds), True)
    if any(map(options.get, STOCK_OUTPUTS)):
        fields = dict(stock(**inputs, return_dict=True))

    (described, own_view), texts = model.described(names, view), None
    context = model.context(own_view)
    if labels is None:
        _warn_of_template(model, names)
        _warn_of_ties(model, names)
    else:
        step = replace(model.draw_step(context, image_embeds, described, labels), label_smoothing=label_smoothing)
        fields["loss"], fields["loss_terms"] = step_loss(step)
        if loss_only:
            return Losses(loss=fields["loss"], **fields["loss_terms"])
        if step.context is context and step.names == step.classes and len(step.prompts) == context.num_prompts:
            texts = step.texts[: len(names)].mean(1)  # the step happened to compute what prediction uses
    texts = model.tuned_features(described, context, differentiable=True) if texts is None else texts

    logits = model.head(names, scoring, texts)(image_embeds)
    fields |= {"logits_per_image": logits, "logits_per_text": logits.T, "text_embeds": texts}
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
    model = backbone.token_embedding.active
    if model is None or input_ids is None:
        output = stock(input_ids, attention_mask, position_ids, return_dict=True, **options)
        return output.to_tuple() if return_dict is False else output

    names, context = [name.token_ids for name in _names_in(model, input_ids)], model.context()
    ids, pooled = context.frame(model.text, names, min_length=input_ids.shape[-1])
    up_to_end = torch.arange(ids.shape[1], device=ids.device) <= pooled[:, None]
    mask = up_to_end.long() if backbone.causal and attention_mask is not None else None
    output, at_pooled = stock(ids, mask, None, return_dict=True, **options), (torch.arange(len(ids)), pooled)
    if (states := context.pooled_states(model.text, names)) is not None:
        output.last_hidden_state = output.last_hidden_state.index_put(at_pooled, states.to(output.last_hidden_state))
    # The stock CLIP may pool at the largest id, which an added token takes from the end token.
    output.pooler_output = backbone.pooler_output(output.last_hidden_state[at_pooled])

    if context.num_prompts > 1:
        # With these weights the mean points the same way as the mean of the unit features.
        lengths = backbone.features_of_pooler_output(output.pooler_output).norm(dim=-1).view(len(names), -1)
        weights = F.normalize(1 / lengths, p=1)
        output = type(output)(**{key: _mean_over_prompts(value, weights) for key, value in output.items()})
    return output.to_tuple() if return_dict is False else output


def _mean_over_prompts(value: Any, weights: Tensor) -> Any:
    if isinstance(value, tuple):
        return tuple(_mean_over_prompts(item, weights) for item in value)
    return torch.einsum("np,np...->n...", weights.to(value.dtype), value.unflatten(0, weights.shape))


def _names_in(model: AdaptedModel, input_ids: Tensor) -> list[ClassName]:
    """The class name in each row of a tokenizer's output, spelled as it was in training."""
    adapter, text = model.adapter, model.text
    rows = model.backbone.unframe(input_ids, text.special)
    known = [name for part in adapter.parts for name in part.classes]
    read = {name.typed_ids: name.token_ids for name in known if name.typed_ids}
    read |= {name.token_ids: name.token_ids for name in known}
    if adapter.base.keeps_spaces and text.tokenizer is not None:
        others = [row for row in rows if row not in read]
        read |= zip(others, text.tokenize([text.tokenizer.decode(row).strip() for row in others]), strict=True)
    return [ClassName.of_tokens(read.get(row, row)) for row in rows]


def _warn_of_ties(model: AdaptedModel, names: Sequence[ClassName]) -> None:
    for classes in model.adapter.views.values():
        if alike := next((same for name in names if len(same := classes.by_tokens.get(name.token_ids, [])) > 1), None):
            labels = " and ".join(repr(classes.names[index].label) for index in alike)
            warnings.warn(f"{labels} have the same token ids; only `PromptClassifier` tells them apart.", stacklevel=2)


def _warn_of_template(model: AdaptedModel, names: Sequence[ClassName]) -> None:
    texts = {name.token_ids for name in names}
    trained = {tokens for classes in model.adapter.views.values() for tokens in classes.by_tokens}
    if len(texts) > 1 and len({text[:TEMPLATE_TOKENS] for text in texts}) == 1 and not trained & texts:
        warnings.warn(
            "All the texts begin with the same words, but the adapter supplies its own: pass bare class names. "
            'In a pipeline, set hypothesis_template="{}".',
            stacklevel=2,
        )

"""The `forward` of an adapted model. It replaces the stock one, not hooks it, to skip the stock text pass."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput
from transformers.utils import ModelOutput

from ..adapter.model import Scoring, step_loss
from ..backbones import Backbone
from ..backbones.encoder import embedding_by
from ..heads.classes import answering
from ..heads.tags import TagHead
from ..losses.terms import ranking_loss
from ..messages import warn
from ..numerics import unit
from ..prompts.names import ClassName
from .live import LiveModel

VISION_OPTIONS = {"interpolate_pos_encoding", "output_hidden_states", "output_attentions"}
STOCK_OUTPUTS = ("return_loss", "output_hidden_states", "output_attentions")
TEMPLATE_TOKENS = 3
LABEL_SETTINGS = ("id2label", "label2id", "problem_type")


@dataclass
class ClassifierOutput(ImageClassifierOutput):
    #: In training mode only: the Trainer's evaluation would take any further field for logits.
    loss_terms: dict[str, Tensor] | None = None


class Losses(dict[str, Tensor]):
    """What `loss_only` returns: "loss", and each term by its name."""

    @property
    def loss(self) -> Tensor:
        return self["loss"]

    @property
    def loss_terms(self) -> dict[str, Tensor]:
        return {name: term for name, term in self.items() if name != "loss"}


def dual_forward(
    backbone: Backbone,
    stock: Callable[..., ModelOutput],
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
) -> ModelOutput | tuple[Any, ...]:
    """Each row of `input_ids` is a bare class name. With no text, this is a classifier of the adapter's own classes.

    The Trainer passes `class_names` in place of `input_ids`: token ids could not tell all its classes apart.
    """
    refuse_adapter_names(options)
    if input_ids is not None and input_ids.is_floating_point():  # `model(pixel_values)`, as for any classifier
        input_ids, pixel_values = None, input_ids
    model: LiveModel | None = backbone.token_embedding.active
    inputs = {"input_ids": input_ids, "pixel_values": pixel_values, "attention_mask": attention_mask, **options}
    if model is None:
        if input_ids is None or pixel_values is None:
            raise ValueError("With no active adapter, the base model needs `input_ids` and `pixel_values`.")
        output = stock(**inputs, return_dict=True)
        if labels is not None:
            output = type(output)(**{**output, "loss": F.cross_entropy(output.logits_per_image, labels)})
        return _returned(output, return_dict)

    is_classifier = input_ids is None and class_names is None
    names = class_names or (_own_names(model, view) if input_ids is None else _names_in(model, input_ids))
    vision = None
    if image_embeds is None:
        if pixel_values is None:
            raise ValueError("Pass the images as `pixel_values`, or their features as `image_embeds`.")
        vision_options = {key: options[key] for key in options.keys() & VISION_OPTIONS}
        image_embeds, vision = backbone.image_pass(pixel_values, model.adapter.layers.blocks, **vision_options)
    if input_ids is not None:
        _check_texts(model, names, with_labels=labels is not None)

    described, own_view = model.described(names, view)
    context = model.context(own_view)
    wants_gradient = torch.is_grad_enabled() and any(weight.requires_grad for weight in backbone.model.parameters())
    losses: dict[str, Any] = {}
    texts = None
    if labels is not None and (model.layer.training or not is_classifier):
        dropout = model.adapter.settings.context_dropout if model.layer.training else 0.0
        seen = context.perturbed(dropout) if wants_gradient else context
        step = replace(model.draw_step(seen, image_embeds, described, labels), label_smoothing=label_smoothing)
        losses["loss"], losses["loss_terms"] = step_loss(step)
        if seen is context and step.names == step.classes and len(step.prompts) == context.num_prompts:
            texts = step.texts[: len(names)].mean(1)  # the step happened to compute what prediction uses
    if wants_gradient:
        model.count_training_pass()
    else:
        model.warn_if_unmoved()
    if loss_only and losses:
        return Losses(loss=losses["loss"], **losses["loss_terms"])

    if texts is None:
        texts = model.tuned_features(described, context, wants_gradient)
    samples = 0 if losses else None
    head = model.head(names, Scoring(prompt_only, samples, view, model.has_pooled_only(image_embeds), True), texts)
    if is_classifier:
        name_outputs(backbone, head.names, model.adapter.multi_label)
        logits = answering(head)(image_embeds) - (head.threshold if isinstance(head, TagHead) else 0)
        if labels is not None and not losses:
            given = labels.to(logits.device, torch.bool if labels.ndim == 2 else torch.long)
            losses["loss"] = ranking_loss(logits, given) if given.ndim == 2 else F.cross_entropy(logits, given)
        states = {key: vision.get(key) for key in ("hidden_states", "attentions")} if vision else {}
        return _returned(ClassifierOutput(logits=logits, **losses, **states), return_dict)

    fields = {"vision_model_output": vision}
    if any(map(options.get, STOCK_OUTPUTS)):
        fields = dict(stock(**inputs, return_dict=True))
    logits = head(image_embeds)
    fields |= {**losses, "logits_per_image": logits, "logits_per_text": logits.T, "text_embeds": texts}
    fields["image_embeds"] = unit(image_embeds[:, : backbone.feature_size])
    return _returned(backbone.output_class(**fields), return_dict)


def text_forward(
    backbone: Backbone,
    stock: Callable[..., ModelOutput],
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    return_dict: bool | None = None,
    **options: Any,
) -> ModelOutput | tuple[Any, ...]:
    """The stock tower on the prompted texts. Input padded to full length, as diffusion models need, stays that long."""
    refuse_adapter_names(options)
    model: LiveModel | None = backbone.token_embedding.active
    if model is None or input_ids is None:
        return _returned(stock(input_ids, attention_mask, position_ids, return_dict=True, **options), return_dict)

    names, view = model.described(_names_in(model, input_ids), None)
    context = model.context(view)
    texts = [text for name in names for text in name.texts]
    ids, pooled, embed = context.frame(model.text, texts, min_length=input_ids.shape[-1])
    up_to_end = torch.arange(ids.shape[1], device=ids.device) <= pooled[:, None]
    mask = up_to_end.long() if backbone.causal and attention_mask is not None else None
    with embedding_by(backbone, lambda: embed(ids)):
        output = stock(ids.clamp(min=0), mask, None, return_dict=True, **options)
    at_pooled = (torch.arange(len(ids)), pooled)
    if (states := context.pooled_states(model.text, texts)) is not None:
        output.last_hidden_state = output.last_hidden_state.index_put(at_pooled, states.to(output.last_hidden_state))
    # The stock CLIP may pool at the largest id, which an added token takes from the end token.
    output.pooler_output = backbone.pooler_output(output.last_hidden_state[at_pooled])

    if len(ids) > len(names):
        # With these weights the mean points the same way as the mean of the unit features.
        lengths = backbone.project(output.last_hidden_state[at_pooled]).norm(dim=-1)
        by_name = lengths.split([len(name.texts) * context.num_prompts for name in names])
        weights = [F.normalize(1 / own, p=1, dim=0) for own in by_name]
        output = type(output)(**{key: _mean_by_name(value, weights) for key, value in output.items()})
    return _returned(output, return_dict)


def refuse_adapter_names(options: Mapping[str, object]) -> None:
    if options.get("adapter_names") is not None:
        raise ValueError("`adapter_names` cannot be used: all the rows share one prompt. Choose it with `set_adapter`.")


def _returned(output: ModelOutput, return_dict: bool | None) -> ModelOutput | tuple[Any, ...]:
    return output.to_tuple() if return_dict is False else output


def _mean_by_name(value: Any, weights: Sequence[Tensor]) -> Any:
    if isinstance(value, tuple):
        return tuple(_mean_by_name(item, weights) for item in value)
    by_name = zip(weights, value.split(list(map(len, weights))), strict=True)
    return torch.stack([torch.tensordot(own.to(value.dtype), rows, 1) for own, rows in by_name])


def _own_names(model: LiveModel, view: str | None) -> list[ClassName]:
    views = model.adapter.views
    if not (labels := model.labels(view)):
        raise ValueError(
            "The adapter has no classes: make it with `EMPLConfig(classes=[...])`, or pass their names as `input_ids`."
        )
    return views[view or min(views)].names if view or len(views) == 1 else model.class_names(labels)


def _names_in(model: LiveModel, input_ids: Tensor) -> list[ClassName]:
    """The class name in each row of a tokenizer's output, spelled as it was in training. It has no label."""
    adapter, text = model.adapter, model.text
    rows = model.backbone.unframe(input_ids, text.special)
    known = [name for part in adapter.parts for name in part.classes]
    read = {name.typed_ids: name.token_ids for name in known if name.typed_ids}
    read |= {name.token_ids: name.token_ids for name in known}
    if adapter.base.keeps_spaces and text.tokenizer is not None:
        others = [row for row in rows if row not in read]
        read |= zip(others, text.tokenize([text.tokenizer.decode(row).strip() for row in others]), strict=True)
    return [ClassName("", "", read.get(row, row), None) for row in rows]


def _check_texts(model: LiveModel, names: Sequence[ClassName], with_labels: bool) -> None:
    """For texts that do not mean what their caller takes them for."""
    rows = Counter(name.token_ids for name in names)
    owners = {
        tokens: [classes.names[index].label for index in indices]
        for classes in model.adapter.views.values()
        for tokens, indices in classes.by_tokens.items()
        if tokens in rows
    }
    if with_labels:
        if any(count > max(len(owners.get(tokens, ())), 1) for tokens, count in rows.items()):
            raise ValueError(
                "A text stands twice in `input_ids`, whose rows `labels` index. Pass each class's name once, not one "
                "for each image; or make the adapter with `EMPLConfig(classes=[...])`, and pass no text."
            )
    elif alike := next((labels for labels in owners.values() if len(labels) > 1), None):
        tied = " and ".join(map(repr, alike))
        warn(f"{tied} have the same token ids; leave out `input_ids` to tell them apart.")
    elif len(rows) > 1 and len({tokens[:TEMPLATE_TOKENS] for tokens in rows}) == 1 and not owners:
        warn(
            "All the texts begin with the same words, but the adapter supplies its own: pass bare class names. "
            'In a pipeline, set hypothesis_template="{}".'
        )


def install(backbone: Backbone) -> None:
    """The Trainer looks for `labels` in the signature of the class's `forward`, so a dual model gets a subclass."""
    model = backbone.model
    backbone.text_model.forward = partial(text_forward, backbone, backbone.text_model.forward)
    if backbone.is_dual:
        model.forward = partial(dual_forward, backbone, model.forward)
        model.stock_labels = {name: getattr(model.config, name) for name in LABEL_SETTINGS}
        model.__class__ = _with_labels(model.__class__)


def uninstall(backbone: Backbone) -> None:
    model = backbone.model
    for module in {backbone.text_model, model}:
        if getattr(module.forward, "func", None) in (text_forward, dual_forward):
            module.forward = module.forward.args[1]
    if hasattr(model, "stock_labels"):
        model.config.update(vars(model).pop("stock_labels"))
        model.__class__ = type(model).__base__


def name_outputs(backbone: Backbone, labels: Sequence[str], are_tags: bool) -> None:
    config = backbone.model.config
    config.id2label = dict(enumerate(labels))
    config.label2id = {label: index for index, label in enumerate(labels)}
    config.problem_type = "multi_label_classification" if are_tags else None


@cache
def _with_labels(stock: type) -> type:
    def forward(self: PreTrainedModel, *args: Any, labels: Tensor | None = None, **options: Any) -> Any:
        return self.forward(*args, labels=labels, **options)  # the instance's own

    members = {
        "forward": forward,
        "accepts_loss_kwargs": False,  # the loss is a mean, which the Trainer must divide under gradient accumulation
        "__module__": stock.__module__,  # with the name, this is what a saved adapter records
        "__reduce_ex__": lambda self, _: (_blank, (stock,), self.__getstate__()),
    }
    return type(stock.__name__, (stock,), members)


def _blank(stock: type) -> PreTrainedModel:
    return object.__new__(_with_labels(stock))

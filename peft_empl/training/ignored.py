"""What users of the stock `Trainer` may ask for that has no meaning here. None of it is ignored in silence."""

import warnings
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer

from ..backbones import Backbone
from ..tuner.layer import EMPLLayer

OWN_BATCHES = "the steps run on cached image features"
IGNORED = {
    "data_collator": OWN_BATCHES,
    "dataloader_drop_last": OWN_BATCHES,
    "batch_eval_metrics": "`compute_metrics` gets all the rows at once",
    "include_for_metrics": "`compute_metrics` gets the logits and the labels",
}
CARD_KEYS = {"language": "language", "license": "license", "tags": "tags", "dataset_tags": "datasets"}


def warn_of_ignored(backbone: Backbone, args: Any, trainer_options: dict[str, Any]) -> None:
    for name, reason in IGNORED.items():
        if trainer_options.get(name) or getattr(args, name, None):
            warnings.warn(f"`{name}` is ignored: {reason}.", stacklevel=3)
    if any(weight.requires_grad for module in backbone.vision_modules() for weight in module.parameters()):
        warnings.warn(
            f"The vision tower's trainable weights, such as a LoRA's, get no gradient: {OWN_BATCHES}. "
            "They are not saved with the adapter either.",
            stacklevel=3,
        )
    elif any(isinstance(one, BaseTunerLayer) and not isinstance(one, EMPLLayer) for one in backbone.model.modules()):
        warnings.warn("The model has another adapter, such as a LoRA, which is not saved with this one.", stacklevel=3)


def header_entries(options: dict[str, Any]) -> dict[str, Any]:
    """A card's header, from the arguments of `create_model_card`."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in sorted(given.keys() - CARD_KEYS.keys()):
        warnings.warn(f"`{name}` is ignored: the card takes that from the adapter and its evaluation.", stacklevel=3)
    metadata = {CARD_KEYS[name]: value for name, value in given.items() if name in CARD_KEYS}
    return metadata | ({"tags": [tags]} if isinstance(tags := metadata.get("tags"), str) else {})

"""Turns the config of an older format into today's. No other module knows of those formats.

Their tensors need no change, as each format only adds to them. Released adapters depend on every number here.
"""

import copy
import re
from typing import Any

from .records import FORMAT_VERSION

Values = dict[str, Any]


def upgraded(values: Values) -> Values:
    version = values["format_version"]
    if type(version) is not int or version < 1 or version == FORMAT_VERSION:
        return values
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The adapter has format_version {version}, but this peft-empl reads up to {FORMAT_VERSION}. "
            "Upgrade peft-empl."
        )
    values = copy.deepcopy(values) | {"format_version": FORMAT_VERSION}
    try:
        if values["base"] is not None:  # else it is a config alone, of settings
            if version == 1:
                _from_format_1(values)
            if version <= 2:
                _from_format_2(values, has_image_labels=version > 1)
            _from_format_3(values)
    except (KeyError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise ValueError(f"The adapter's config is not that of format {version}: {error!r:.100}.") from error
    return values


def _from_format_1(values: Values) -> None:
    """It had no pull and no half precision, knew a class by its tokens alone, and saved no head."""
    values |= {"frozen_pull": 0.0, "default_dtype": "float32", "recipes": {}}
    texts: dict[tuple[str, tuple[int, ...]], str] = {}
    for part in values["parts"]:
        for name in part["classes"]:
            name["text"] = texts.setdefault((part["view"], tuple(name["token_ids"])), name["text"])
    for view in {part["view"] for part in values["parts"] if part["statistics"]}:
        values["recipes"][view] = _first_head([part for part in values["parts"] if part["view"] == view])


def _from_format_2(values: Values, has_image_labels: bool) -> None:
    """It had one shape of input tokens for all the parts, and a row of them even for a pool."""
    base, parts = values["base"], values["parts"]
    if values["frozen_pull"] is None and (values["empl_weight"] or values["num_unseen"]):
        values["frozen_pull"] = 8.0  # its default
    layout = {name: base.pop(name) for name in ("prefix_ids", "init_ids", "projector_rank", "vocab_size")} | {
        "kind": "tokens",
        "prompts": values["num_prompts"],
        "tokens": values["num_virtual_tokens"],
        "class_position": values["class_position"],
    }
    for view, head in values["recipes"].items():
        of_view = [part["statistics"] for part in parts if part["view"] == view and part["statistics"]]
        head |= {"task": "classes", "fitted": any(one.get("recipe") for one in of_view)}
        # One class was no filter. Only the view's weights say so, so it becomes one when the adapter is changed.
        names = {tuple(name["token_ids"]) for part in parts if part["view"] == view for name in part["classes"]}
        head["filters"] = len(names) > 1
    for part in parts:
        part["context"] = dict(layout)
        if (old := part["statistics"]) is None:
            continue
        head, is_pool = old.get("recipe"), old.get("pool")
        if head is None:  # from format 1
            values["default_dtype"] = "float32"
        part["statistics"] = {name: old[name] for name in ("counts", "feature_size", "rank", "response")} | {
            "layers": old.get("layers", {}),
            "residuals": [old["residual"], *old.get("layer_residuals", [])],
            "head": head | {"task": "classes"}
            if head
            else _first_head([one for one in parts if one["view"] == part["view"]]),
            "images": 0 if is_pool else round(sum(old["counts"])) + old.get("stray_ids", 0),
            "has_image_labels": has_image_labels,
            # It was not recorded. The reader takes the labels that the adapter has.
            "pseudo_labels_from": "" if is_pool else None,
        }


def _from_format_3(values: Values) -> None:
    """Its classes were scored by the regression alone, and its gate read the same text as new names did."""
    if values["prediction_samples"] and values["chain_moves"] == "unseen":
        # Its sampling moved no class's prompt. All it did was to give new names the tuned text.
        values["prediction_samples"] = 0
        for head in values["recipes"].values():
            head["tuned_share_of_new"] = 1.0
    of_parts = [part["statistics"]["head"] for part in values["parts"] if part["statistics"]]
    for head in (*values["recipes"].values(), *of_parts):
        if head["task"] == "classes":
            head |= {"cosine_share": 0.0, "gate_tuned_share": head["tuned_share_of_new"]}
            for name, value in {"filter_limit": 1.45, "filter_name_weight": 0.06, "filter_slope": 5.5}.items():
                head.setdefault(name, value)  # format 2 had no filters


def _first_head(parts: list[Values]) -> Values:
    """Format 1's: the pooled feature and the tuned text alone, with weights that follow from the counts."""
    counts: dict[tuple[int, ...], float] = {}
    for part in (part for part in parts if part["statistics"]):
        for name, count in zip(part["classes"], part["statistics"]["counts"], strict=True):
            counts[tuple(name["token_ids"])] = counts.get(tuple(name["token_ids"]), 0) + count
    sizes, texts = [count for count in counts.values() if count], [c["text"] for p in parts for c in p["classes"]]
    shots = len(sizes) / sum(1 / count for count in sizes)
    all_numbers = all(re.fullmatch(r"([a-z]|class |label )?\d+", text) for text in texts)
    unused = ("centring", "gate_output_weight", "gate_output_share", "gate_distance_weight", "spread_prior")
    return dict.fromkeys(unused, 0.0) | {
        **dict.fromkeys(("tuned_share", "tuned_share_of_new", "gate_name_weight", "pool_row_weight"), 1.0),
        "task": "classes",
        "fitted": False,
        "opening_ids": [],
        "prompt_weight": min(max(2 / shots**0.5, 0.5), 1.0),
        "statistics_weight": 12.0 if all_numbers else min(3 * shots ** (1 / 3), 12.0),
        "usual_output": 0.5,
        "usual_output_among": 1,
        "novelty": None,
        "ridge": 0.04,
        "far": 1.4,
    }

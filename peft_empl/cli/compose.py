"""Combine adapters, without their images."""

import argparse
from typing import TYPE_CHECKING

from . import common

if TYPE_CHECKING:
    from ..adapter.adapter import Adapter


def _weight(text: str) -> float | str:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is neither a number nor 'auto'") from None


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapters", nargs="+", metavar="ADAPTER", help="a folder, a Hub id, or ID@REVISION")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--weights", nargs="+", type=_weight, metavar="W", help="one for each adapter, or `auto`")
    parser.add_argument("--method", choices=["statistics", "linear", "replay"], default="statistics")
    parser.add_argument(
        "--remove", nargs="+", default=[], metavar="PART", help="parts to take out, as `inspect` names them"
    )
    parser.add_argument("--pair_template", help="the text of a pair of views, such as '{color} coloured {object}'")
    parser.add_argument("--preset", help="what replay trains, such as deep or empl (default: the kind of the parts)")
    parser.add_argument("--seed", type=int, help="of the draws (default: 0)")
    common.add_hub_flags(parser)
    common.add_data_flags(parser, required=False)
    common.add_base_model_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..data.sources import read_training_rows
    from ..training.composing import compose

    common.check_destination(args)
    if args.weights and "auto" in args.weights and len(args.weights) > 1:
        raise ValueError("`--weights auto` takes no numbers.")
    if args.dataset is None and args.classes:
        raise ValueError("`--classes` chooses rows of `--dataset`. To leave classes out, use `peft-empl edit --drop`.")
    if args.dataset is None:
        common.warn_of_ignored(args, [*common.DATA_FLAGS, "backend"], "without `--dataset`")
    if args.method != "replay" and args.weights != ["auto"]:
        common.warn_of_ignored(args, ["base_model", "device", "dtype", "seed"], "here: this composition runs no model")
    data = args.dataset and read_training_rows(args.dataset, common.read_options(args), args.classes)
    weights = args.weights[0] if args.weights == ["auto"] else args.weights
    names = ("remove", "pair_template", "preset", "base_model", "device", "dtype", "backend")
    options = {name: getattr(args, name) for name in names}
    composite = compose(args.adapters, weights, args.method, dataset=data, seed=args.seed or 0, **options)
    print_parts(composite)
    common.publish(composite, args)


def print_parts(adapter: "Adapter") -> None:
    rows = [["part", "weight", "view", "classes", "images in statistics"]]
    for part in adapter.parts:
        images = "pseudo-labels" if part.is_pool else str(len(part.images.ids)) if part.images else "none"
        images += ", all in another part" if part.images and part.images.redundant else ""
        rows.append([part.name or "(itself)", f"{part.weight:.3f}", part.view, str(len(part.classes)), images])
    common.print_table(rows)

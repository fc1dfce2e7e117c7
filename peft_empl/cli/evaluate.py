"""Measure an adapter on labelled images, beside the base model."""

import argparse
import json
import sys
from dataclasses import replace
from typing import Any

from . import common


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_adapter_flags(parser)
    common.add_data_flags(parser, required=True)
    parser.add_argument("--split", help="default: test, else validation, else the only one")
    common.add_group_flag(parser)
    common.add_scoring_flags(parser)
    parser.add_argument(
        "--max_error", type=float, metavar="SHARE", help="find the lowest --min_score that keeps the error below this"
    )
    parser.add_argument("--against", metavar="ADAPTER", help="give the gain over it, and the answers that changed")
    parser.add_argument("--mistakes", action="store_true", help="list the images that the adapter gets wrong")
    common.add_output_flag(parser, "--plot", "PNG", "draw the confusion matrix")


def run(args: argparse.Namespace) -> None:
    from ..data.sources import describe
    from ..evaluation.plots import PlotOutput, confusion_plot
    from ..evaluation.testing import Test
    from ..heads.tasks import task_of

    plot = PlotOutput(args.plot, args.overwrite) if args.plot else None
    scoring = common.scoring_of(args)
    reading = replace(common.read_options(args), group_column=args.group_column)
    test = Test(*common.open_adapter(args), args.dataset, reading, args.split, args.classes, scoring)
    if plot:
        task_of(test.rows.labels).check_one_label("A confusion matrix needs one label an image.")
    against = args.against and common.open_adapter(argparse.Namespace(**vars(args) | {"adapter": args.against}))
    print(describe({test.split: test.rows}), file=sys.stderr)
    figures, results = test.run(args.mistakes, args.max_error, against)

    if args.json:
        print(json.dumps(figures))
    else:
        common.print_figures(figures, f"{test.split}, {figures['images']} images", results)
        for view, of_view in figures.get("views", {}).items():
            print()
            common.print_figures(of_view, f"{view} alone")
        print()
        common.print_table(_class_rows(figures) if "confusion" in figures else common.tag_rows(figures))
        _print_images(["wrong", "label", "predicted"], figures.get("mistakes", []))
        if found := figures.get("against"):
            _print_images(["changed", "label", "before", "after"], found["changed"])
            gain = f"{100 * found['gain']:+.1f} points (95% interval {common.span(found['interval'], '+.1f')})"
            print(f"\nGain in {common.METRICS[results[0].metric]}: {gain}. Answers changed: {len(found['changed'])}.")
        if args.max_error:
            print(f"\n{_promise(figures, f'at most {100 * args.max_error:g}% wrong, with 90% confidence')}")
    if plot:
        plot.save(confusion_plot(figures["confusion"], list(figures["per_class"])))


def _print_images(header: list[str], images: list[dict[str, Any]]) -> None:
    if images:
        print()
        common.print_table([header, *(list(map(str, one.values())) for one in images)])


def _promise(figures: dict[str, Any], bound: str) -> str:
    if figures["min_score"] is not None:
        answered = common.percent(figures["answered"])
        return f"--min_score {figures['min_score']:g} answers {answered} of the images, {bound}."
    if figures["images_needed"]:
        return f"These are too few images to promise {bound}. About {figures['images_needed']} like them would do."
    return f"No --min_score can promise {bound}: even the surest answers are wrong too often."


def _class_rows(figures: dict[str, Any]) -> list[list[str]]:
    before, after = figures["zero_shot_per_class"], figures["per_class"]
    rows = [
        [name, common.percent(before[name]), common.percent(value)]
        for name, value in after.items()
        if value is not None
    ]
    return [["accuracy by class", "zero-shot", "tuned"], *rows]

"""Measure an adapter on labelled images, beside the base model."""

import argparse
import json
import sys
from typing import Any

from .common import (
    add_adapter_flags,
    add_data_flags,
    add_output_flag,
    add_scoring_flags,
    open_adapter,
    percent,
    print_figures,
    print_table,
    read_options,
    scoring_of,
    tag_rows,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    add_data_flags(parser, required=True)
    parser.add_argument("--split", help="default: test, else validation, else the only one")
    add_scoring_flags(parser)
    parser.add_argument("--mistakes", action="store_true", help="list the images that the adapter gets wrong")
    add_output_flag(parser, "--plot", "PNG", "draw the confusion matrix")


def run(args: argparse.Namespace) -> None:
    from ..data.sources import describe
    from ..evaluation.plots import PlotOutput, confusion_plot
    from ..evaluation.testing import Test

    plot = PlotOutput(args.plot, args.overwrite) if args.plot else None
    scoring = scoring_of(args)
    test = Test(*open_adapter(args), args.dataset, read_options(args), args.split, args.classes, scoring)
    if args.plot and test.rows.multi_label:
        raise ValueError("A confusion matrix needs one label an image.")
    print(describe({test.split: test.rows}), file=sys.stderr)
    figures, results = test.run(args.mistakes)

    if args.json:
        print(json.dumps(figures))
    else:
        print_figures(figures, f"{test.split}, {figures['images']} images", results)
        for view, of_view in figures.get("views", {}).items():
            print()
            print_figures(of_view, f"{view} alone")
        print()
        print_table(_class_rows(figures) if "confusion" in figures else tag_rows(figures))
        if figures.get("mistakes"):
            print()
            print_table(
                [["wrong", "label", "predicted"], *(list(map(str, one.values())) for one in figures["mistakes"])]
            )
    if plot:
        plot.save(confusion_plot(figures["confusion"], list(figures["per_class"])))


def _class_rows(figures: dict[str, Any]) -> list[list[str]]:
    before, after = figures["zero_shot_per_class"], figures["per_class"]
    rows = [[name, percent(before[name]), percent(value)] for name, value in after.items() if value is not None]
    return [["accuracy by class", "zero-shot", "tuned"], *rows]

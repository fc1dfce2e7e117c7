"""Measure an adapter on labelled images, beside the base model."""

import argparse
import json
import warnings

from .common import (
    add_adapter_flags,
    add_data_flags,
    add_scoring_flags,
    open_classifier,
    percent,
    picture_path,
    print_figures,
    print_table,
    read_options,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    add_data_flags(parser, required=True)
    parser.add_argument("--split", help="default: test, else validation, else the only one")
    add_scoring_flags(parser)
    parser.add_argument("--plot", type=picture_path, metavar="PNG", help="draw the confusion matrix")


def run(args: argparse.Namespace) -> None:
    from ..data.sources import read_test_rows
    from ..evaluation.report import report

    split, data = read_test_rows(args.dataset, read_options(args), args.split)
    data = data.keep(args.classes) if args.classes else data
    if args.plot and data.multi_label:
        raise ValueError("A confusion matrix needs one label an image.")
    if split == "train" and not args.split:
        warnings.warn(
            "The data has no test split. If the adapter trained on it, this is training accuracy.", stacklevel=1
        )
    figures = report(open_classifier(args), data, prompt_only=args.prompt_only, samples=args.samples)

    if args.json:
        print(json.dumps({"split": split, **figures}))
    else:
        print_figures(figures, f"{split}, {len(data)} images")
        print()
        before, after = figures["zero_shot_per_class"], figures["per_class"]
        header = ["average precision" if data.multi_label else "accuracy by class", "zero-shot", "tuned"]
        print_table([header, *([name, percent(before[name]), percent(after[name])] for name in data.classes)])
    if args.plot:
        from ..evaluation.plots import confusion_plot

        confusion_plot(figures["confusion"], data.classes).savefig(args.plot)

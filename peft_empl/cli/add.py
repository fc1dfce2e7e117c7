"""Give an adapter new classes or more images, with no training."""

import argparse

from .common import (
    add_adapter_flags,
    add_data_flags,
    add_hub_flags,
    check_destination,
    open_classifier,
    publish,
    read_options,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    add_data_flags(parser, required=True)
    parser.add_argument("--view", help="the view to add to, if the adapter has several")
    parser.add_argument("--output_dir", required=True)
    add_hub_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..data.sources import read_training_rows
    from ..hub.saved import SavedAdapter
    from ..training.adding import add_to_statistics

    check_destination(args)
    data = read_training_rows(args.dataset, read_options(args), args.classes)
    classifier = open_classifier(args)
    added = add_to_statistics(classifier, data, args.view)
    print(f"Added {added} images; {len(data) - added} were already counted.")
    publish(SavedAdapter.of_model(classifier.model), args)

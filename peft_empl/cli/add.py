"""Give an adapter new classes, more images or unlabelled ones, with no training."""

import argparse

from .common import (
    DATA_FLAGS,
    READING_FLAGS,
    add_adapter_flags,
    add_data_flags,
    add_hub_flags,
    check_destination,
    publish,
    warn_of_ignored,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    add_data_flags(parser, required=False, learns=True)
    parser.add_argument("--names", nargs="+", metavar="NAME", help="classes that have only a name")
    parser.add_argument("--unlabelled", metavar="DIR", help="images without labels; they replace any earlier ones")
    parser.add_argument("--view", help="the view to add to, if the adapter has several")
    parser.add_argument("--output_dir", required=True)
    add_hub_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..adapter.changing.adding import added

    check_destination(args)
    if args.dataset is None:
        warn_of_ignored(args, DATA_FLAGS, "without `--dataset`")
    what = (args.dataset, args.names, args.descriptions, args.unlabelled, args.classes, args.view)
    reading = {name: getattr(args, name) for name in ("label_column", *READING_FLAGS)}
    publish(added(args.adapter, *what, reading, (args.device, args.dtype, args.base_model, args.backend), print), args)

"""Give an adapter new classes, more images or unlabelled ones, with no training."""

import argparse

from .common import DATA_FLAGS, add_adapter_flags, add_data_flags, add_hub_flags, check_destination, publish


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    add_data_flags(parser, required=False, learns=True)
    parser.add_argument("--names", nargs="+", metavar="NAME", help="classes that have only a name")
    parser.add_argument("--unlabelled", metavar="DIR", help="images without labels; they replace any earlier ones")
    parser.add_argument("--view", help="the view to add to, if the adapter has several")
    parser.add_argument("--output_dir", required=True, help="where the result is saved; it may be the adapter's own")
    add_hub_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..adapter.changing.adding import add

    check_destination(args)
    flags = (*DATA_FLAGS, "names", "descriptions", "unlabelled", "view", "base_model", "device", "dtype", "backend")
    publish(add(args.adapter, args.dataset, log=print, **{name: getattr(args, name) for name in flags}), args)

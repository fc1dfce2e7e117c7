"""Rename, merge or drop an adapter's classes, with no images."""

import argparse

from .common import add_hub_flags, check_destination, publish


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="the folder, Hub id or ID@REVISION of an adapter")
    parser.add_argument(
        "--rename",
        nargs=2,
        action="append",
        default=[],
        metavar=("OLD", "NEW"),
        help="onto another class: merge the two",
    )
    parser.add_argument("--drop", nargs="+", action="extend", default=[], metavar="NAME")
    parser.add_argument("--view", help="the view to edit, if several have a class of that name")
    parser.add_argument("--base_model", help="a copy of the adapter's base model, if it has moved")
    parser.add_argument("--output_dir", required=True)
    add_hub_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..messages import counted, some
    from ..training.editing import edit

    check_destination(args)
    if len(rename := dict(args.rename)) < len(args.rename):
        raise ValueError("A class is renamed twice.")
    edited = edit(args.adapter, rename=rename, drop=args.drop, view=args.view, base_model=args.base_model)
    print(f"It now has {counted(len(edited.classes), 'class')}: {some(edited.classes)}.")
    publish(edited, args)

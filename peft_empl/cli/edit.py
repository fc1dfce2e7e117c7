"""Rename, describe, merge or drop an adapter's classes, with no images."""

import argparse
from functools import partial

from ..messages import counted, some
from .common import add_hub_flags, check_destination, publish


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="the folder, Hub id or ID@REVISION of an adapter")
    pairs = partial(parser.add_argument, nargs=2, action="append", default=[])
    pairs("--rename", metavar=("OLD", "NEW"), help="onto another class: merge the two")
    pairs("--describe", metavar=("LABEL", "TEXT"), help="what the model reads for a class; repeat it for several texts")
    parser.add_argument("--drop", nargs="+", action="extend", default=[], metavar="NAME")
    parser.add_argument("--view", help="the view to edit, if several have a class of that name")
    parser.add_argument("--base_model", help="a copy of the adapter's base model, if it has moved")
    parser.add_argument("--output_dir", required=True)
    add_hub_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..adapter.changing.editing import edit

    check_destination(args)
    if len(rename := dict(args.rename)) < len(args.rename):
        raise ValueError("A class is renamed twice.")
    texts = {label: [text for other, text in args.describe if other == label] for label, _ in args.describe}
    edited = edit(
        args.adapter, rename=rename, describe=texts, drop=args.drop, view=args.view, base_model=args.base_model
    )
    print(f"It now has {counted(len(edited.classes), 'class')}: {some(edited.classes)}.")
    for name in (name for classes in edited.views.values() for name in classes.names):
        if name.descriptions and name.label in (*rename.values(), *texts):
            print(f"The model reads {name.label!r} as {some(one.text for one in name.descriptions)}.")
    publish(edited, args)

"""Rank a pile of images by a text, by examples, or by both."""

import argparse
import json
import sys

from ..messages import counted, printable
from .common import add_base_model_flags, add_output_flag

DEFAULT_TOP_K = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("images", nargs="+", metavar="FOLDER", help="the pile: folders or image files")
    parser.add_argument("--text", metavar="T", help='what the images should show, such as "red car"')
    for flag, meaning in (("--like", "examples"), ("--unlike", "counter-examples")):
        parser.add_argument(flag, nargs="+", action="extend", metavar="IMAGE", help=f"{meaning}: files or folders")
    parser.add_argument("--model", metavar="ADAPTER_OR_MODEL", help="a folder, Hub id or ID@REVISION (default: SigLIP)")
    add_base_model_flags(parser)
    parser.add_argument(
        "--top_k",
        type=int,
        metavar="K",
        help=f"keep the best K (default: {DEFAULT_TOP_K}; all with --json or --output, unless they are copied)",
    )
    parser.add_argument("--json", action="store_true")
    add_output_flag(parser, "--output", "FILE.csv", "write the matches as a table")
    parser.add_argument("--copy_into", metavar="DIR", help="copy the matches into this folder")


def run(args: argparse.Namespace) -> int:
    from ..adapter.opening import open_model
    from ..backbones.loading import DEFAULT_MODEL
    from ..classifier.search import keep_matches, search_pile
    from ..classifier.sorting import Folders
    from ..data.pile import list_pile
    from ..outputs import TableOutput

    lists_all = (args.json or args.output is not None) and args.copy_into is None
    top_k = DEFAULT_TOP_K if args.top_k is None and not lists_all else args.top_k
    table = None if args.output is None else TableOutput(args.output, args.overwrite)
    folder = None if args.copy_into is None else Folders(args.copy_into)
    files = list_pile(args.images)
    if folder:
        files = {file: files[file] for file in folder.without_copies(files)}
    model, encoder = open_model(args.model or DEFAULT_MODEL, args.device, args.dtype, args.base_model, args.backend)
    matches, errors = search_pile(model, encoder, files, args.text, args.like, args.unlike, top_k)
    for error in errors:
        print(f"error: {printable(error)}", file=sys.stderr)
    if not matches:
        return int(bool(errors))
    keep_matches(matches, table, folder)

    if args.json:
        sys.stdout.writelines(f"{json.dumps(match)}\n" for match in matches)
    elif args.output is None:
        sys.stdout.writelines(f"{printable(match['image'])}\t{match['score']:.2f}\n" for match in matches)
    for place in filter(None, (args.output, args.copy_into)):
        print(f"Kept {counted(len(matches), 'image')} in {printable(place)}", file=sys.stderr)
    return int(bool(errors))

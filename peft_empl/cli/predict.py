"""Classify images."""

import argparse
import json
import sys

from ..messages import printable
from .common import add_adapter_flags, add_scoring_flags, open_classifier, percent, scoring_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="any names (default: the adapter's classes)")
    parser.add_argument("--allow_none", action="store_true", help='answer "none of these" where no class fits')
    add_scoring_flags(parser)


def run(args: argparse.Namespace) -> int:
    from ..inference.files import expand, predict_files

    files, scoring, failed = expand(args.images), scoring_of(args), False
    for answer in predict_files(open_classifier(args), files, args.classes, scoring, args.allow_none):
        if isinstance(answer, Exception):
            print(f"error: {printable(answer)}", file=sys.stderr)
            failed = True
        elif args.json:
            print(json.dumps(answer), flush=True)
        else:
            labels = answer.get("labels", [answer["label"]])
            shown = [f"{label} ({percent(answer['scores'][label])})" for label in labels if label is not None]
            print(f"{printable(answer['image'])}\t{printable(', '.join(shown)) or '(none of these)'}", flush=True)
    return int(failed)

"""Classify images, and sort them into a table or folders."""

import argparse
import json
import os
import sys
from collections import Counter
from typing import Any

from ..messages import printable
from .common import add_adapter_flags, add_output_flag, add_scoring_flags, percent, print_table, scoring_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    parser.add_argument("images", nargs="+", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="any names (default: the adapter's classes)")
    parser.add_argument("--allow_none", action="store_true", help='answer "none of these" where no class fits')
    parser.add_argument("--top_k", type=int, metavar="K", help="give the K likeliest classes")
    parser.add_argument("--min_score", type=float, metavar="S", help='answer "unsure" below this score, from 0 to 1')
    add_output_flag(parser, "--output", "FILE.csv", "write the answers as a table")
    parser.add_argument("--sort_into", metavar="DIR", help="copy each image into a folder for its class")
    add_scoring_flags(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm.auto import tqdm

    from ..classifier.answers import Answerer
    from ..classifier.files import Processes, expand, open_for, predict_files
    from ..classifier.sorting import AnswerTable, labels_of

    table = None if args.output is None else AnswerTable(args.output, args.overwrite)
    scoring = scoring_of(args)
    files = expand(args.images)
    only_counts = bool(args.output or args.sort_into) and not args.json
    is_launched = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "MASTER_ADDR" in os.environ
    processes = Processes(args.device) if is_launched else None
    model, encoder = open_for(
        args.adapter, args.classes, scoring, args.device, args.dtype, args.base_model, args.backend
    )
    answerer = Answerer(model, args.classes, scoring, args.allow_none, args.top_k, args.min_score)
    counts = Counter[str]()
    failed = False
    for answer in predict_files(answerer, encoder, files, table, args.sort_into, processes):
        if isinstance(answer, Exception):
            tqdm.write(f"error: {printable(answer)}", file=sys.stderr)
            failed = True
        elif only_counts:
            counts.update(labels_of(answer))
        else:
            tqdm.write(json.dumps(answer) if args.json else _line(answer, args.top_k), file=sys.stdout)
            sys.stdout.flush()
    if only_counts and (processes is None or processes.is_first):
        print_table([["answer", "images"], *([label, str(count)] for label, count in counts.most_common())])
    return int(failed)


def _line(answer: dict[str, Any], top_k: int | None) -> str:
    from ..classifier.sorting import ranked

    scores, label = answer["scores"], answer["label"]
    names = [name for name, _ in ranked(answer)[:top_k]] if top_k else answer.get("labels", [label])
    shown = [f"{name} ({percent(scores[name])})" for name in names if name in scores]
    if label not in scores or not shown:
        shown.insert(0, "(none of these)" if label is None or label in scores else f"({label})")
    return f"{printable(answer['image'])}\t{printable(', '.join(shown))}"

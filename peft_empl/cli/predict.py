"""Classify images or a dataset, and sort them into a table or folders."""

import argparse
import json
import sys
from collections import Counter
from functools import partial
from typing import Any

from ..messages import printable
from .common import add_adapter_flags, add_output_flag, add_scoring_flags, percent, print_table, scoring_of

#: Of fewer images, a share says little.
MANY_IMAGES = 20


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_adapter_flags(parser)
    parser.add_argument("images", nargs="*", metavar="IMAGE_OR_FOLDER")
    parser.add_argument("--dataset", help="in place of images: what `train` reads, or WebDataset shards")
    parser.add_argument("--split", help="default: all of a single table; else test, validation or train")
    parser.add_argument("--image_column", help="default: found by its name or type")
    parser.add_argument("--image_dir", metavar="DIR", help="the folder of the images that a table names")
    parser.add_argument("--dataset_config", metavar="NAME", help="the configuration of a Hub dataset")
    parser.add_argument("--classes", nargs="+", metavar="NAME", help="any names (default: the adapter's classes)")
    parser.add_argument("--allow_none", action="store_true", help='answer "none of these" where no class fits')
    parser.add_argument("--top_k", type=int, metavar="K", help="give the K likeliest classes")
    parser.add_argument("--min_score", type=float, metavar="S", help='answer "unsure" below this score, from 0 to 1')
    add_output_flag(parser, "--output", "FILE", "write the answers as a table: .csv or .parquet")
    parser.add_argument("--resume", action="store_true", help="go on where a run with this --output was stopped")
    parser.add_argument("--sort_into", metavar="DIR", help="copy each image into a folder for its class")
    add_scoring_flags(parser)


def run(args: argparse.Namespace) -> int:
    from tqdm.auto import tqdm

    from ..classifier.answers import Answerer
    from ..classifier.files import Processes, expand, open_for, predict_files
    from ..classifier.sorting import AnswerTable, labels_of

    of_dataset = (args.dataset, args.split, args.image_column, args.image_dir, args.dataset_config)
    if any(of_dataset) if args.images else not args.dataset:
        raise ValueError("Give either images and folders, or `--dataset` and the flags that say how it is read.")
    if args.dataset is not None and args.sort_into:
        raise ValueError("`--sort_into` copies files; give their folder in place of `--dataset`.")
    if args.resume and args.output is None:
        raise ValueError("`--resume` needs the `--output` of the run that was stopped.")
    table = None if args.output is None else AnswerTable(args.output, args.overwrite)
    if args.images:
        predict = partial(predict_files, files=expand(args.images), sort_into=args.sort_into)
    else:
        from ..classifier.rows import predict_rows
        from ..data.streams import ReadOptions, open_stream

        options = ReadOptions(None, args.image_column, args.image_dir, None, args.dataset_config)
        predict = partial(predict_rows, stream=open_stream(args.dataset, options, args.split), resume=args.resume)
    scoring = scoring_of(args)
    team = Processes().join(args.device)
    model, encoder = open_for(
        args.adapter, args.classes, scoring, args.device, args.dtype, args.base_model, args.backend
    )
    answerer = Answerer(model, args.classes, scoring, args.allow_none, args.top_k, args.min_score)
    answerer.check_names(is_written := bool(args.output or args.sort_into))
    counts, is_novel = Counter[str](), Counter[bool]()
    failed = False
    for answer in predict(answerer, encoder, table=table, team=team):
        if "error" in answer:
            row = f"No answer for row {answer['row']}. " if "row" in answer else ""
            tqdm.write(f"error: {row}{printable(answer['error'])}", file=sys.stderr)
            failed = True
            continue
        if answer["novelty"] is not None:
            is_novel[answer["novelty"] > 0] += 1
        if is_written and not args.json:
            counts.update(labels_of(answer))
        else:
            tqdm.write(json.dumps(answer) if args.json else _line(answer, args.top_k), file=sys.stdout)
            sys.stdout.flush()
    if counts:
        print_table([["answer", "images"], *([label, str(count)] for label, count in counts.most_common())])
    if is_novel.total() >= MANY_IMAGES:
        share, usual = percent(is_novel[True] / is_novel.total()), answerer.false_alarms
        expected = f"; expect about {usual:.0%} where nothing has changed" if usual else ""
        print(f"{share} of {is_novel.total():,} images are unlike the training images{expected}.", file=sys.stderr)
    return int(failed)


def _line(answer: dict[str, Any], top_k: int | None) -> str:
    from ..classifier.sorting import ranked

    scores, label = answer["scores"], answer["label"]
    names = [name for name, _ in ranked(answer)[:top_k]] if top_k else answer.get("labels", [label])
    shown = [f"{name} ({percent(scores[name])})" for name in names if name in scores]
    if label not in scores or not shown:
        shown.insert(0, "(none of these)" if label is None or label in scores else f"({label})")
    image = answer["image"] or f"row {answer['row']}"
    return f"{printable(image)}\t{printable(', '.join(shown))}"

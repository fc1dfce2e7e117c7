"""Estimate accuracy, and find wrong labels, duplicates and the images to label next. It needs no adapter."""

import argparse
import json
from typing import Any

from ..messages import printable
from . import common

LISTED = 10


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_data_flags(parser, required=True, learns=True)
    common.add_group_flag(parser)
    parser.add_argument("--model", help="a CLIP or SigLIP id or folder (default: google/siglip-base-patch16-224)")
    parser.add_argument("--unlabelled", metavar="DIR", help="images from which to pick those to label next")
    common.add_output_flag(parser, "--report", "FILE.html", "write a page on which to look at them and fix labels")
    parser.add_argument("--json", action="store_true")
    common.add_device_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..review.checking import check

    names = (
        "model",
        "unlabelled",
        "report",
        "overwrite",
        "descriptions",
        "device",
        "dtype",
        "backend",
        *common.DATA_FLAGS,
    )
    findings = check(args.dataset, group_column=args.group_column, **{name: getattr(args, name) for name in names})
    if args.json:
        print(json.dumps(findings))
        return
    for number, (view, of_view) in enumerate(findings.get("views", {None: findings}).items()):
        if view is not None:
            print("\n" * (number > 0) + f"# {printable(view)}\n")
        _print_findings(of_view)
    if args.report:
        print(f"\nThe page is {printable(args.report)}")


def _print_findings(findings: dict[str, Any]) -> None:
    from ..review.findings import DOUBTFUL

    if "f1" in findings:
        common.print_figures(findings, f"estimate, {findings['images']} images left out in turn")
        print()
        common.print_table(common.tag_rows(findings))
    elif findings["accuracy"] is None:
        print("There is no estimate of accuracy: it needs two unlike images in a class.")
    else:
        _print_trust(findings)
    suspects = [one for one in findings["suspects"] if one["doubt"] > DOUBTFUL]
    _section(
        ["doubtful label", "label", "suggested", "doubt"],
        [[one["image"], one["label"], one["suggested"], common.percent(one["doubt"])] for one in suspects],
    )
    _section(["duplicates"], [[" = ".join(group)] for group in findings["duplicates"]])
    if "label_next" in findings:
        _section(["label next"], [[image] for image in findings["label_next"]])


def _print_trust(findings: dict[str, Any]) -> None:
    print(
        f"Estimated accuracy: {common.percent(findings['accuracy'])} (95% interval {common.span(findings['interval'])})"
    )
    print(f"Zero-shot: {common.percent(findings['zero_shot_accuracy'])}")
    print(f"Each of {findings['images']} images was scored without itself and its group or near copies.\n")
    common.print_table(
        [["class", "recall"], *([name, common.percent(value)] for name, value in findings["recall"].items())]
    )
    _section(
        ["most confused", "images"], [[" / ".join(one["classes"]), str(one["images"])] for one in findings["confused"]]
    )
    rows = [
        [
            str(one["min_score"]),
            common.percent(one["answered"]),
            common.percent(one["accuracy"]),
            common.span(one["interval"]),
        ]
        for one in findings["thresholds"]
    ]
    _section(["--min_score", "answered", "of those, right", "95% interval"], rows)


def _section(header: list[str], rows: list[list[str]]) -> None:
    print()
    common.print_table([header, *rows[:LISTED]] if rows else [[f"{header[0]}: none"]])
    if len(rows) > LISTED:
        print(f"and {len(rows) - LISTED} more, which --json lists")

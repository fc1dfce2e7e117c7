"""Write the image tower and the classifier as one ONNX graph, with a script that needs no torch."""

import argparse

from ..messages import printable
from .common import DATA_FLAGS, add_data_flags, add_hub_flags, check_destination, hub_id, read_options, warn_of_ignored


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("adapter", help="the folder, Hub id or ID@REVISION of an adapter, or of a base model")
    parser.add_argument("--output_dir", required=True)
    parser.add_argument("--allow_none", action="store_true", help='add the output `none`, for "none of these"')
    parser.add_argument("--int8", action="store_true", help="smaller and faster; calibrated on the images of --dataset")
    add_data_flags(parser, required=False, classes="any names to choose among (default: the adapter's classes)")
    parser.add_argument("--base_model", help="a copy of the adapter's base model, if it has moved")
    parser.add_argument("--device", help="for the texts and the comparison (default: a GPU if there is one)")
    add_hub_flags(parser)


def run(args: argparse.Namespace) -> None:
    from ..adapter.opening import open_model
    from ..data.unlabelled import read_any_images
    from ..export.exporting import Export
    from ..export.replacing import check_free

    check_destination(args, check_free)
    if args.int8 and args.dataset is None:
        raise ValueError("`--int8` calibrates on your own images: pass `--dataset`.")
    if not args.int8:
        warn_of_ignored(args, [name for name in ("dataset", *DATA_FLAGS) if name != "classes"], "without `--int8`")
    images = read_any_images(args.dataset, read_options(args)) if args.int8 else None
    export = Export(
        *open_model(args.adapter, args.device, "float32", args.base_model), args.classes, args.allow_none, images
    )
    if export.agreement:
        print(export.agreement)
    export.save(args.output_dir, args.license)
    print(f"The export is in {printable(args.output_dir)}", flush=True)
    if args.push_to_hub:
        print(f"Pushed to {export.push(hub_id(args), args.hub_private_repo, args.license).repo_url}")

"""Show where cached features are and how much room they take, or delete them."""

import argparse


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true")


def run(args: argparse.Namespace) -> None:
    from ..cache import cache_root, cache_size, clear_cache

    if args.clear:
        clear_cache()
    entries, size = cache_size()
    print(f"{cache_root()}: {entries} entries, {size / 1e6:.1f} MB")

"""Train an adapter: `accelerate launch examples/train.py FLAGS`, with the flags of `peft-empl train`."""

import sys

from peft_empl.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))

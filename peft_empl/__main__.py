"""`python -m peft_empl`, and so `accelerate launch -m peft_empl`, is the command line."""

import sys

from .cli import main

sys.exit(main())

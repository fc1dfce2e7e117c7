"""From what an adapter knows and a list of names to a `Head`. Functions of tensors: no PEFT, no datasets."""

"""Losses, as functions of tensors. `docs/methods.md` states the maths."""

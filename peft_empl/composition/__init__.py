"""Saved adapters in, a composite out."""

from .composing import compose

__all__ = ["compose"]

"""Saved adapters in, a composite or an edited one out."""

from .composing import compose
from .editing import edit

__all__ = ["compose", "edit"]

"""Classifying images with an adapter."""

from .classifier import PromptClassifier
from .files import sort_images

__all__ = ["PromptClassifier", "sort_images"]

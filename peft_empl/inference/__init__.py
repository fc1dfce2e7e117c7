"""Classifying images with an adapter."""

from .classifier import PromptClassifier

__all__ = ["PromptClassifier"]

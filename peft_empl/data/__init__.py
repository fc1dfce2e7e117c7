"""Datasets in; class names and cached image features out."""

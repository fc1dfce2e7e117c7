"""Saving, loading and pushing adapters, and their model cards."""

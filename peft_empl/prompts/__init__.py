"""Class names, and the contexts that turn them into text features."""

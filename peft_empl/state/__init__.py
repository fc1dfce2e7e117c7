"""What an adapter knows, as frozen dataclasses, and its saved form. Nothing here needs a base model."""

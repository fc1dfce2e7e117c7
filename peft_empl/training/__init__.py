"""Training an adapter on cached image features."""

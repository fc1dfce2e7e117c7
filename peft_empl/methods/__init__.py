"""An adapter on a base model: text features, a training step, taking in images, and building heads."""

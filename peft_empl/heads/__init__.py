"""Statistics of image features, and the heads that turn a feature into scores. Functions of tensors only."""

"""`check`, and the page on which its findings are reviewed."""

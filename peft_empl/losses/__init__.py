"""The terms of the training loss, and the step that adds them up. `docs/methods.md` states the maths."""

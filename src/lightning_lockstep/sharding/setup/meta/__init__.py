"""Models on the meta device: what was written to their tensors, and their initialisers where that is not known."""

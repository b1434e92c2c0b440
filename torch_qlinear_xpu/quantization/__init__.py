"""Converting float models: which layers, with which input transform, and how they are rounded."""

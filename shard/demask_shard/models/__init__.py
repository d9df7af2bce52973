"""Models: their configs, their layers, the families of checkpoints, and loading."""

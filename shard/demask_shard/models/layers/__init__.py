"""The few layers from which models are built.

Each allocates this rank's share of its weights. Its `weight_copies` says which stored tensors
fill them.
"""

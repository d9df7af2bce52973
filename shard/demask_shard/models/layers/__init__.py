"""The few layers from which models are built.

Each allocates this rank's share of its weights, and `loads` says which stored tensors fill them.
"""

"""One model replica.

Imports point one way: server, engine, then decoding and models, then kernels.
"""

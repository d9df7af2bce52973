"""Decoding, in NumPy.

A *loop* decides what the model sees, and a *rule* which positions get a token.
"""

"""Decoding, in plain Python: a *loop* decides what the model sees, a *rule* which positions get a token."""

"""Fills the holes in a text, with one request to a shard for all of them."""

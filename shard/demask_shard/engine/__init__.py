"""Runs many requests through one model, a step at a time."""

"""Decides which requests hold pages and which take part in a step. None of it needs torch."""

"""Turns the final states of rows into summaries. It is no part of any model."""

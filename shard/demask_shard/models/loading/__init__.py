"""Reads a checkpoint: its config, its tokenizer and its weights."""

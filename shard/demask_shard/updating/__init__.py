"""Brings new weights into the host's memory and checks them, while the old ones serve."""

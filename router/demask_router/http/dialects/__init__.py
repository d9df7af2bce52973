"""A *dialect* is one vendor's form of a generation: a body to read, and a writer of its reply."""

"""The `demask` command. It imports lazily, so that a router needs no torch."""

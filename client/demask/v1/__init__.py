"""Stubs generated from protos/demask/v1 by `make protos`."""

"""Runs a step on the device: packing, staging, CUDA graphs and memory."""

"""The front process, which speaks gRPC and never imports torch, and the rank process behind it."""

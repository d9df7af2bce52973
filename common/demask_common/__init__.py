"""What the router, the shard and the command share: settings, limits, listening and logging."""

"""A shard over several hosts: how they meet, and how they notice that one is lost."""

"""How a model is split over the ranks of a shard, and how their results are joined."""

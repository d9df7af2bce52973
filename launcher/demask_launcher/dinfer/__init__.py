"""The serving interface of dInfer, over a real router and shards."""

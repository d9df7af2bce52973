"""The loop that takes steps, its options and its start-up."""

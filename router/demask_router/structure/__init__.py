"""The structure of an answer: its thinking, its tool calls and the constraint on its content."""

"""The bundled demo model: its tasks, its tokenizer and the script that trains it."""

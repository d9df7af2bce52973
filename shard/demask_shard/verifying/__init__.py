"""`demask verify`: the engine as it is configured, against a reference."""

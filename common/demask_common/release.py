"""Which release this is. A test keeps it equal to the version in pyproject.toml."""

RELEASE = "0.1.0"

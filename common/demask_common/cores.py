"""How many cores this process may use."""


def usable_cores() -> int:
    """Unlike `os.cpu_count`, this heeds `taskset` and a container's CPU limit."""
    import loky  # A router imports this module, and runs without loky.

    return int(loky.cpu_count())

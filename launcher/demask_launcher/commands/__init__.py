"""The subcommands of `demask`."""

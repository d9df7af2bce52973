"""`demask eval` and `demask compare`: accuracy against speed, on the user's own prompts."""

"""The plain data that the parts of a step hand to each other. None of it needs torch.

Segments say what the layers compute, rows say where a prediction is wanted, and summaries come
back.
"""

"""`--engine sglang`: a worker that speaks the link of `server.link` as rank 0 does.

Only `engine` imports sglang.
"""

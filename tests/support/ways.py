# By a loop or rule that one family brings: that family's tiny checkpoint, and quick settings.
OWN_WAYS = {
    "indel": (
        "llada2_2",
        {"rule": "indel", "threshold": 0.5, "steps": 6, "max_post_edit_steps": 3},
    ),
    "seeded": ("nemotron", {"loop": "seeded", "threshold": 0.5, "block_length": 7}),
    "speculative": ("nemotron", {"loop": "speculative", "threshold": 0.0, "block_length": 5}),
    "scheduled": ("dream", {"rule": "scheduled", "steps": 4, "block_length": 16, "cache": "none"}),
    "subblock": ("fast_dllm", {"threshold": 0.5, "block_length": 8, "sub_block_length": 3}),
    "canvas": ("gemma", {"block_length": 16, "max_denoising_steps": 4}),
}

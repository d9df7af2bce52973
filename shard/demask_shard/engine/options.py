from dataclasses import dataclass

from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """What an operator may choose about the model and its engine."""

    model: str | None = option(
        None, "A checkpoint folder or hub id. Default: the bundled demo model."
    )
    revision: str | None = option(None, "A hub model's commit, tag or branch. Default: main.")
    adapter: str | None = option(
        None, "A folder with a PEFT LoRA adapter, to merge into the model."
    )
    load_format: str = option(
        "safetensors",
        "'random' makes up the weights, for benchmarks.",
        choices=("safetensors", "random"),
    )
    device: str = option(
        "auto", "'auto' takes CUDA where there is one.", choices=("auto", "cpu", "cuda")
    )
    dtype: str = option(
        "auto",
        "'auto' is bfloat16 on CUDA and float32 on CPU.",
        choices=("auto", "bfloat16", "float16", "float32"),
    )
    quantization: str = option(
        "none",
        "'fp8' multiplies in 8 bits: faster, smaller, less exact.",
        choices=("none", "fp8"),
    )
    pack_weights: bool | None = option(
        None,
        "Hold weights in 12 bits where that is faster. Needs bfloat16. Default: on for Hopper.",
    )
    tp: int = option(
        1, "Ranks per shard, one per GPU, over which the model is split.", low=1, high=64
    )
    ep: int = option(
        1, "Groups of those ranks that each hold their own experts; must divide --tp.", low=1
    )
    dp_attention: int = option(
        1, "Groups of those ranks that each attend for their own requests; must divide --tp.", low=1
    )
    ranks_share_gpu: bool = option(
        False, "Run every rank on one GPU, to test a split. It is very slow."
    )
    mask_id: int | None = option(None, "The mask token's id. Default: the checkpoint's.", low=0)
    stop_id: tuple[int, ...] = option(
        (), "An id that ends answers; repeatable. Default: the checkpoint's.", low=0
    )
    context_length: int | None = option(
        None, "Most positions per request. Default: the model's, or what the KV cache holds.", low=2
    )
    max_running: int = option(128, "Most requests decoded at once.", low=1)
    max_waiting: int = option(1024, "Most requests queued; further ones are refused.", low=0)
    step_tokens: int | None = option(
        None, "Token budget of a step. Default: 8192 on CUDA, 1024 on CPU.", low=1
    )
    kv_tokens: int | None = option(
        None, "Positions in the KV cache. Default: what free memory holds.", low=1
    )
    gpu_memory_fraction: float = option(
        0.9, "How full the GPU's memory may get.", low=0.01, high=1.0
    )
    prefix_cache: bool = option(
        True, "Reuse the KV of earlier requests that began with the same tokens."
    )
    role: str = option(
        "both", "'prefill' reads long prompts for other shards.", choices=("both", "prefill")
    )
    pull_timeout: float = option(
        10.0, "Seconds that pages may take to come from a prefill shard.", low=0.1, high=86400
    )
    cuda_graphs: bool = option(
        True, "Replay CUDA graphs. Without, start-up is quicker and steps are slower."
    )

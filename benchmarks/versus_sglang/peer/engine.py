"""sglang.Engine with the fastest settings that we have found for these workloads."""

import json
import os
from functools import partial
from pathlib import Path

import torch
from sglang.srt.entrypoints.engine import Engine

from benchmarks.versus_sglang.peer.plan import Plan
from benchmarks.versus_sglang.peer.scheduler import run_scheduler
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.sglang_engine.folder import stage_folder

OPTIONS = {
    "dllm_algorithm": "LowConfidence",
    "max_running_requests": 64,  # the default is 1
    "attention_backend": "flashinfer",  # the one with which it captures CUDA graphs
    # The prefill graph is never replayed: in diffusion mode, prompts run in the decode graphs too.
    "disable_prefill_cuda_graph": True,
    "mem_fraction_static": 0.75,  # KV for all the runs of a workload, and room for float32 logits
    "dtype": "bfloat16",
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "trust_remote_code": True,  # for the config class that stage_folder writes
    "log_level": "warning",
}

# SGLang ships no tiles for this shape on this card. By tokens in a step: M, N, K and warps.
TUNED_CARD = "NVIDIA H100 80GB HBM3"
TILES = {
    32: (16, 64, 128, 4),
    256: (16, 128, 128, 8),
    1024: (64, 128, 64, 4),
    2048: (64, 128, 64, 4),
}


def start_engine(plan: Plan, folder: Path) -> Engine:
    model = folder / "model"
    model.mkdir()
    stage_folder(Checkpoint(str(plan.shape)), model, with_weights=False)
    if torch.cuda.get_device_name() == TUNED_CARD:
        _write_tiles(folder)
        os.environ.setdefault("SGLANG_MOE_CONFIG_DIR", str(folder))
    Engine.run_scheduler_process_func = staticmethod(partial(run_scheduler, plan))
    return Engine(model_path=str(model), dllm_fdfo=plan.first_done_first_out, **OPTIONS)


def _write_tiles(folder: Path) -> None:
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps")
    tiles = {
        n: dict(zip(names, tile, strict=True), GROUP_SIZE_M=1, num_stages=3)
        for n, tile in TILES.items()
    }
    file_name = f"E=256,N=512,device_name={TUNED_CARD.replace(' ', '_')}.json"
    path = folder / "configs" / "triton_3_6_0" / file_name
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(tiles))

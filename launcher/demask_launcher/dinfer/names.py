"""dInfer's names for the fields and flags that an error can blame."""

from collections.abc import Iterable

PARAMETERS = {
    "max_tokens": "gen_length",
    "stop_token_ids": "eos_id",
    "--mask-id": "SamplingParams.mask_id",
    "--stop-id": "SamplingParams.eos_id",
    "--device": "num_gpus, where 0 means the CPU",
    "--tp": "tpep_size",
    "--ep": "ep_size",
    "--model": "model",
    "--cuda-graphs": "SamplingParams.enable_torch_compile",
}


def with_parameters(message: str, at_fault: Iterable[str | None]) -> str:
    """Adds to a message which of the caller's parameters it is about."""
    notes = [f"{name} is {PARAMETERS[name]}" for name in at_fault if name in PARAMETERS]
    return f"{message} (here {' and '.join(notes)})" if notes else message

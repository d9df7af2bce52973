import logging
import os
import time
import weakref
from collections.abc import Mapping
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from numbers import Integral
from typing import TYPE_CHECKING, Any, Self

import grpc

from demask import Client, DemaskError, Reply
from demask_common.errors import StartupError
from demask_launcher.dinfer.engine_options import checked_engine_options
from demask_launcher.dinfer.fleet import Fleet
from demask_launcher.dinfer.names import with_parameters
from demask_launcher.dinfer.params import SamplingParams
from demask_launcher.gpus import shard_environments, visible_gpus
from demask_shard.models.loading.hub import resolve_revision

if TYPE_CHECKING:
    from torch import Tensor

log = logging.getLogger(__name__)

BACKENDS = (None, "native", "sglang", "vllm")
ROWS_PER_SHARD = 128  # in flight at once, so that no batch overflows a queue
CHECK_SECONDS = 0.05


class DiffusionLLMServing:
    """Starts a router and `dp_size` shards of `tpep_size` ranks, and returns when they are ready.

    The checkpoint tells its own type, and every backend runs on demask's engine. `timeout` bounds
    each call of `generate`, in seconds. Bad input raises ValueError; a worker's failure or a
    timeout raises RuntimeError.

    `engine_options` are the shard's flags by their Python names, as in {"adapter": folder}.
    With an `admin_key`, `demask.Admin(serving.address, api_key=admin_key)` can update the weights.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None,
        model_type: str | None = None,
        sample_params: SamplingParams | None = None,
        server_port: int | None = None,
        num_gpus: int | None = None,
        dp_size: int | None = None,
        tpep_size: int | None = None,
        backend: str | None = None,
        timeout: float | None = None,
        max_retries: int = 3,
        start_port: int = 30000,
        end_port: int = 60000,
        *,
        engine_options: Mapping[str, Any] | None = None,
        admin_key: str | None = None,
    ) -> None:
        if backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS}, not {backend!r}")
        for name, size in (("dp_size", dp_size), ("tpep_size", tpep_size)):
            if size is not None and size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        engine_flags = checked_engine_options(engine_options or {})
        self.sample_params = params = sample_params or SamplingParams()
        self.num_forwards = 0  # the most that any row of the last call took part in
        self._timeout, self._shards = timeout, dp_size or 1
        self._warned_block_lengths: set[int] = set()

        try:
            gpus = visible_gpus() if num_gpus != 0 else []
        except StartupError as error:
            raise RuntimeError(with_parameters(str(error), error.flags)) from None
        if gpus and not 0 <= (num_gpus or 0) <= len(gpus):
            raise ValueError(f"num_gpus is {num_gpus}, but there are {len(gpus)}")
        gpus = gpus[:num_gpus]
        ranks = tpep_size or max(1, len(gpus) // self._shards)
        try:
            environments = shard_environments(gpus, self._shards, ranks)
        except StartupError as error:
            raise ValueError(str(error)) from None
        commit = engine_flags.get("revision")
        if model is not None and self._shards > 1:  # They must all load the same commit.
            try:
                commit = resolve_revision(os.fspath(model), commit)
            except StartupError as error:
                raise RuntimeError(str(error)) from None
        flags = engine_flags | {
            "model": model,
            "revision": commit,
            "device": "cuda" if gpus else "cpu",
            "tp": ranks,
            "ep": params.ep_size,
            "mask_id": params.mask_id,
            "stop_id": params.eos_id,
            "cuda_graphs": params.enable_torch_compile,
        }

        self._fleet = Fleet(range(start_port, end_port + 1), max_retries, admin_key)
        self._stop = weakref.finalize(self, self._fleet.stop)
        try:
            # The address is the router's, and any Client can use it.
            self.address = self._fleet.start(flags, environments, server_port)
            with Client(self.address) as client:
                self._model = client.model_info()
            params.options_for(self._model)
        except BaseException:
            self._stop()
            raise

    def generate(
        self,
        prompts: "Tensor",
        gen_length: int = 128,
        block_length: int = 128,
        sample_params: SamplingParams | None = None,
    ) -> "Tensor":
        """Turns [b, L] ids into prompts and answers.

        The input is padded on the right with the mask, and the output with end-of-text.
        """
        import torch

        if not self._stop.alive:
            raise RuntimeError("stop_serving has been called")
        params = sample_params or self.sample_params
        prompts = torch.as_tensor(prompts)
        if prompts.ndim != 2 or prompts.is_floating_point():
            raise ValueError(
                "prompts must be a [batch, length] tensor of ids, "
                f"not {prompts.dtype} {list(prompts.shape)}"
            )
        if not isinstance(gen_length, Integral):
            raise ValueError(f"gen_length must be an int, not {gen_length!r}")
        rows = [self._without_padding(row) for row in prompts.tolist()]
        longest = max(map(len, rows), default=0)
        if longest + gen_length > params.max_length:
            raise ValueError(
                f"{longest} prompt tokens and gen_length {gen_length} exceed "
                f"max_length {params.max_length}"
            )

        options = params.options_for(self._model) | {
            "max_tokens": gen_length,
            "block_length": block_length,
        }
        replies = self._answer_all(rows, options)
        self._warn_of_block_length(block_length)
        self.num_forwards = max((reply.stats.forwards for reply in replies), default=0)
        texts = [row + reply.token_ids for row, reply in zip(rows, replies, strict=True)]
        width = max(map(len, texts), default=0)
        eos_id = self._model.stop_token_ids[0] if params.eos_id is None else params.eos_id
        padded = [text + [eos_id] * (width - len(text)) for text in texts]
        return torch.tensor(padded, dtype=torch.long, device=prompts.device).reshape(
            len(rows), width
        )

    def stop_serving(self) -> None:
        """Ends every process, and waits for them."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop_serving()

    def _warn_of_block_length(self, length: int | None) -> None:
        """Warns once of each length that a block-causal model was not trained with."""
        trained = self._model.defaults.block_length  # Our shards' default is never changed.
        if self._model.loop != "block_diffusion" or length is None or length == trained:
            return
        if length not in self._warned_block_lengths:
            self._warned_block_lengths.add(length)
            log.warning(
                "block_length is %d, but %s was trained with %d; answers may be much worse. "
                "Pass block_length=%d to generate",
                length,
                self._model.name,
                trained,
                trained,
            )

    def _without_padding(self, row: list[int]) -> list[int]:
        while row and self._model.HasField("mask_id") and row[-1] == self._model.mask_id:
            row.pop()
        return row

    def _answer_all(self, rows: list[list[int]], options: dict[str, Any]) -> list[Reply]:
        deadline = float("inf") if self._timeout is None else time.monotonic() + self._timeout
        seed = options.pop("seed", None)
        # The client closes first, which cancels whatever is still running when an error is raised.
        with (
            ThreadPoolExecutor(ROWS_PER_SHARD * self._shards) as threads,
            Client(self.address) as client,
        ):
            calls = [
                threads.submit(
                    client.generate, row, seed=None if seed is None else seed + index, **options
                )
                for index, row in enumerate(rows)
            ]
            while True:
                seconds_left = max(0, deadline - time.monotonic())
                done, running = wait(calls, min(CHECK_SECONDS, seconds_left), FIRST_EXCEPTION)
                self._fleet.check()
                for call in done:
                    error = call.exception()
                    if isinstance(error, DemaskError):
                        bad_input = error.code == grpc.StatusCode.INVALID_ARGUMENT
                        kind = ValueError if bad_input else RuntimeError
                        message = with_parameters(error.message, [error.field])
                        raise kind(f"row {calls.index(call)}: {message}") from error
                if not running:
                    return [call.result() for call in calls]
                if time.monotonic() >= deadline:
                    raise RuntimeError(f"generate passed its timeout of {self._timeout} s")

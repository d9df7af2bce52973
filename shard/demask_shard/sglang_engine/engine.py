"""All that we use of SGLang."""

import uuid
from collections.abc import AsyncGenerator
from typing import Any

import sglang

from demask_common.errors import StartupError


class Sglang:
    """Must be made in the main thread, inside the event loop that will use it."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        if sglang.__version__.startswith("0."):
            # An abort in the middle of a block leaks its KV page there, which SGLang takes for
            # fatal once it is idle.
            arguments = {"dllm_fdfo": False} | arguments
        try:
            self._engine = sglang.Engine(**arguments)
        except Exception as error:
            raise StartupError(f"SGLang {sglang.__version__} did not start: {error!r}") from None
        self._manager = self._engine.tokenizer_manager
        self.version: str = sglang.__version__
        self.longest_input: int = self._manager.max_req_input_len

    async def generate(self, prompt: list[int], max_tokens: int) -> AsyncGenerator[list[int], None]:
        """Yields the new tokens of each chunk, which are often none.

        It knows no stop id. Closing it aborts.
        """
        request_id = uuid.uuid4().hex
        seen = 0
        sampling = {"max_new_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        try:
            chunks = await self._engine.async_generate(
                input_ids=prompt, sampling_params=sampling, stream=True, rid=request_id
            )
            async for chunk in chunks:
                token_ids = chunk["output_ids"]
                new = list(token_ids[seen:])
                seen = max(seen, len(token_ids))
                yield new
        finally:
            if seen < max_tokens:
                self._manager.abort_request(request_id)

    async def kv_positions(self) -> tuple[int, int]:
        """How many are in use, and how many there are."""
        loads = await self._manager.get_loads()
        used = sum(load.num_used_tokens for load in loads)
        total = sum(load.max_total_num_tokens for load in loads)
        return used, total

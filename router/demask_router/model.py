"""The model as a router knows it: learnt from a shard, so the two cannot disagree."""

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from demask.errors import invalid
from demask.v1 import inference_pb2, shard_pb2
from demask_router.tokenizer import ModelTokenizer

if TYPE_CHECKING:
    from demask.v1.shard_pb2_grpc import ShardAsyncStub

FETCH_SECONDS = 60


@dataclass(frozen=True)
class Model:
    info: inference_pb2.ModelInfo
    fingerprint: str
    tokenizer: ModelTokenizer | None

    @classmethod
    async def fetch(cls, stub: "ShardAsyncStub", description: shard_pb2.DescribeResponse) -> "Model":
        files: dict[str, bytes] = defaultdict(bytes)
        async for piece in stub.FetchTokenizer(shard_pb2.FetchTokenizerRequest(), timeout=FETCH_SECONDS):
            files[piece.name] += piece.data
        tokenizer = await asyncio.to_thread(ModelTokenizer, files, description.model) if files else None
        return cls(description.model, description.fingerprint, tokenizer)

    def tokenizer_for(self, field: str) -> ModelTokenizer:
        if self.tokenizer is None:
            raise invalid(f"{field} needs a tokenizer, and {self.info.name} has none: it serves token ids only")
        return self.tokenizer

"""A shard without a model, which answers at once with text in blocks of 32.

It shows what a router alone can do.
"""

import asyncio
from collections.abc import AsyncIterator

import uvloop
from tokenizers import Tokenizer

from demask.v1 import inference_pb2, shard_pb2_grpc
from demask.v1 import shard_pb2 as pb
from demask_common.listener import Context, Listener, ListenOptions
from demask_common.metrics import Metrics
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.server.description import describe
from demask_shard.server.options import ShardConfig, ShardOptions

BLOCK = 32
TEXT = 'Step 1: 17 + 8 = 25, and {"name": "Zoë", "city": "東京", "job": "pilot"} follows. ' * 4


class ScriptedShard(shard_pb2_grpc.ShardServicer):
    def __init__(self) -> None:
        checkpoint = Checkpoint(None)
        vocabulary = Vocabulary(checkpoint)
        self._model = describe(checkpoint, vocabulary, ShardConfig(ShardOptions()))
        self._model.context_length = checkpoint.config.max_positions
        self._files = vocabulary.files()
        self._block = Tokenizer.from_buffer(self._files["tokenizer.json"]).encode(TEXT).ids[:BLOCK]

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        return pb.DescribeResponse(model=self._model, fingerprint="scripted")

    async def FetchTokenizer(
        self, request: object, context: Context
    ) -> AsyncIterator[pb.FetchTokenizerResponse]:
        for name, data in self._files.items():
            yield pb.FetchTokenizerResponse(name=name, data=data)

    async def WatchLoad(
        self, request: object, context: Context
    ) -> AsyncIterator[pb.WatchLoadResponse]:
        while True:
            yield pb.WatchLoadResponse(ready=True)
            await asyncio.sleep(0.1)

    async def Generate(
        self, request: pb.ShardGenerateRequest, context: Context
    ) -> AsyncIterator[pb.ShardGenerateResponse]:
        blocks = request.max_tokens // BLOCK
        for number in range(1, blocks + 1):
            finish_reason = (
                inference_pb2.FINISH_REASON_LENGTH
                if number == blocks
                else inference_pb2.FINISH_REASON_UNSPECIFIED
            )
            stats = inference_pb2.Stats(steps=number)
            yield pb.ShardGenerateResponse(
                token_ids=self._block, finish_reason=finish_reason, stats=stats
            )

    async def StartProfile(self, request: object, context: Context) -> pb.StartProfileResponse:
        raise NotImplementedError

    async def StopProfile(self, request: object, context: Context) -> pb.StopProfileResponse:
        raise NotImplementedError


async def main() -> None:
    listener = Listener(ListenOptions(port=0), "demask.v1.Shard", Metrics("shard"))
    shard_pb2_grpc.add_ShardServicer_to_server(ScriptedShard(), listener.server)
    await listener.start()
    print(listener.address, flush=True)
    await listener.server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(main())

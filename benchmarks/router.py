"""What a router adds to a request, how much it can relay, and how servers behave when overloaded.

It needs no GPU.
"""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc
import psutil
import uvloop

from demask import AsyncClient, Client, DemaskError
from demask.v1 import shard_pb2
from demask.v1.shard_pb2_grpc import ShardStub
from demask_launcher.child import Child
from demask_launcher.load import percentiles

CHAT = [{"role": "user", "content": "What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?"}]
STREAMS, STREAM_TOKENS = 1000, 1024
ROOM = 32  # of the overloaded shard: half of it running, half waiting


@contextmanager
def started(command: str, **flags: object) -> Iterator[tuple[str, psutil.Process]]:
    # Requests are logged, as they are by default.
    child = Child(command, {"port": 0, **flags}, stderr=subprocess.DEVNULL)
    try:
        address = child.wait_ready()
        assert address, f"demask {command} did not start"
        yield address, psutil.Process(child.process.pid)
    finally:
        child.stop()


def median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(2200):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times[200:])


def report_latency(router: str, shard: str) -> None:
    with Client(router) as client, grpc.insecure_channel(shard) as channel:
        stub, request = (
            ShardStub(channel),
            shard_pb2.ShardGenerateRequest(prompt_ids=client.tokenize(CHAT), max_tokens=32),
        )
        direct = median_ms(lambda: list(stub.Generate(request)))
        routed = median_ms(lambda: client.generate(CHAT, max_tokens=32))
    print(
        f"A one-block chat: {direct:.2f} ms direct, {routed:.2f} ms routed, "
        f"{routed - direct:.2f} ms added"
    )


async def report_relay(router: str, process: psutil.Process) -> None:
    async def read(client: AsyncClient) -> int:
        return sum(
            [len(event.token_ids) async for event in client.stream(CHAT, max_tokens=STREAM_TOKENS)]
        )

    async with AsyncClient(router) as client:
        began, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
        tokens = sum(await asyncio.gather(*(read(client) for _ in range(STREAMS))))
        seconds, cpu = time.perf_counter() - began, sum(process.cpu_times()[:2]) - cpu
    print(
        f"{STREAMS} streams: {tokens / seconds:,.0f} tokens/s, "
        f"{1e6 * cpu / tokens:.1f} µs of router CPU per token"
    )


async def report_overload(
    address: str, process: psutil.Process, callers: int, seconds: float = 8
) -> None:
    """Each caller sends one request after another, and pauses for a second when it is refused."""
    refusals: list[float] = []
    served: list[float] = []

    async def call(client: AsyncClient, delay: float) -> None:
        await asyncio.sleep(delay)
        while (began := time.perf_counter()) < end:
            try:
                await client.generate(CHAT)
                served.append(began)
            except DemaskError as error:
                assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED, error
                refusals.append(1000 * (time.perf_counter() - began))
                await asyncio.sleep(1)

    async with AsyncClient(address) as client:
        end, peak = time.perf_counter() + seconds, 0
        calls = asyncio.gather(*(call(client, number / callers) for number in range(callers)))
        while not calls.done():
            peak = max(
                peak,
                sum(
                    each.memory_info().rss for each in (process, *process.children(recursive=True))
                ),
            )
            await asyncio.sleep(0.25)
        await calls
    timings = percentiles(refusals) if refusals else {}
    speed = ", ".join(f"{name} {ms:.1f} ms" for name, ms in timings.items()) or "-"
    print(
        f"{callers} callers: {len(served)} served, {len(refusals)} refused ({speed}), "
        f"peak {peak >> 20} MiB"
    )


def main() -> None:
    with subprocess.Popen(
        [sys.executable, "-m", "benchmarks.scripted_shard"], stdout=subprocess.PIPE
    ) as scripted:
        try:
            assert scripted.stdout
            shard = scripted.stdout.readline().decode().strip()
            with started("router", shard=shard) as (router, process):
                report_latency(router, shard)
                for _ in range(3):
                    uvloop.run(report_relay(router, process))
        finally:
            scripted.kill()
    with started("serve", device="cpu", max_running=ROOM // 2, max_waiting=ROOM // 2) as (
        address,
        process,
    ):
        for callers in (ROOM, 10 * ROOM):
            uvloop.run(report_overload(address, process, callers))


if __name__ == "__main__":
    main()

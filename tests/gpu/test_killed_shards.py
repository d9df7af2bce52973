"""Streams that move from killed shards keep every bit, in bfloat16."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.gpu.shapes import require_free_memory, shortened
from tests.support.servers import Stack, wait_until

pytestmark = pytest.mark.gpu
STREAMS = 48


def varied_request(number):
    chance = random.Random(number)
    prompt = chance.choices(range(500), k=chance.randint(5, 700))
    options = {"max_tokens": 1024, "ignore_eos": True, "logprobs": True, "seed": number}
    options |= {"rule": "fixed", "steps": 8, "block_length": chance.choice([32, 32, 24])}
    return prompt, options | {"temperature": float(number % 2)}


def answers_under_two_kills(stack, requests):
    """Returns each stream's token ids, log-probabilities and failovers."""
    blocks = threading.Semaphore(0)

    def read(prompt, options):
        events = []
        for event in stack.client.stream(prompt, cache_salt="disturbed", **options):
            events.append(event)
            blocks.release()
        token_ids = [token_id for event in events for token_id in event.token_ids]
        logprobs = [logprob for event in events for logprob in event.logprobs]
        return token_ids, logprobs, events[-1].failovers

    with ThreadPoolExecutor(len(requests)) as threads:
        calls = [threads.submit(read, *each) for each in requests]
        for victim in stack.shards[:2]:
            # Each stream has committed about eight more blocks, so few are killed twice in a row.
            for _ in range(8 * len(requests)):
                assert blocks.acquire(timeout=120)
            victim.process.kill()
            wait_until(lambda victim=victim: victim.process.poll() is not None)
        return [call.result() for call in calls]


def test_answers_are_bit_equal_after_two_of_four_shards_are_killed(tmp_path):
    require_free_memory(40)
    flags = {"device": "cuda", "dtype": "bfloat16", "load_format": "random"}
    flags |= {"kv_tokens": 131_072, "step_tokens": 2048, "gpu_memory_fraction": 1.0}
    model = str(shortened("llada2-mini", tmp_path, layers=2))
    requests = [varied_request(number) for number in range(STREAMS)]
    with Stack(4, model=model, step_timeout=120, **flags) as stack:
        undisturbed = stack.generate_all(requests)
        answers = answers_under_two_kills(stack, requests)
    expected = [(reply.token_ids, reply.logprobs) for reply in undisturbed]
    assert [(token_ids, logprobs) for token_ids, logprobs, _ in answers] == expected
    assert sum(failovers > 0 for *_, failovers in answers) >= STREAMS // 4

"""A stop string and a multi-byte character that are split over two blocks."""

import pytest
from tokenizers import Tokenizer, decoders, models

from tests.support.checkpoints import copy_checkpoint, random_prompt, reference_flags
from tests.support.engines import make_engine, request, run
from tests.support.servers import Stack

PROMPT, BLOCK = random_prompt(8), 8
OPTIONS = {"block_length": BLOCK, "temperature": 20.0, "seed": 1}  # hot, so that no id repeats


@pytest.fixture(scope="module")
def answer():
    [token_ids] = run(make_engine(), [request(PROMPT, 2 * BLOCK, **OPTIONS)])
    assert len(set(token_ids)) == len(token_ids)
    return token_ids


@pytest.fixture(scope="module")
def stack(answer, tmp_path_factory):
    """Its tokenizer spells id n as "(n)".

    The exceptions are the two ids at the block boundary, which are the bytes of "é".
    """
    spellings = {token_id: f"({token_id})" for token_id in range(512)} | {
        answer[BLOCK - 1]: "Ã",
        answer[BLOCK]: "©",
    }
    tokenizer = Tokenizer(
        models.BPE({spelling: token_id for token_id, spelling in spellings.items()}, [])
    )
    tokenizer.decoder = decoders.ByteLevel()
    folder = copy_checkpoint("llada2", tmp_path_factory.mktemp("bytes"))
    tokenizer.save(str(folder / "tokenizer.json"))
    with Stack(**reference_flags(folder)) as stack:
        yield stack


def spelled(token_ids):
    return "".join(f"({token_id})" for token_id in token_ids)


def test_a_split_character_arrives_whole(stack, answer):
    texts = [event.text for event in stack.client.stream(PROMPT, max_tokens=2 * BLOCK, **OPTIONS)]
    assert texts == [spelled(answer[: BLOCK - 1]), "é" + spelled(answer[BLOCK + 1 :]), ""]
    assert stack.client.generate(PROMPT, max_tokens=2 * BLOCK, **OPTIONS).text == "".join(texts)


@pytest.mark.parametrize("include_stop", [False, True])
def test_a_split_stop_ends_the_answer_and_the_work(stack, answer, include_stop):
    stop = f"({answer[BLOCK - 2]})é({answer[BLOCK + 1]})"
    options = {
        "max_tokens": 30_000,
        "ignore_eos": True,
        "stop": stop,
        "include_stop": include_stop,
        **OPTIONS,
    }
    before = stack.shard.load().forwards
    events, reply = (
        list(stack.client.stream(PROMPT, **options)),
        stack.client.generate(PROMPT, **options),
    )
    assert (
        "".join(event.text for event in events)
        == reply.text
        == spelled(answer[: BLOCK - 2]) + stop * include_stop
    )
    assert reply.token_ids == answer[: BLOCK + 2 if include_stop else BLOCK - 2]
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", len(reply.token_ids))
    stack.shard.wait_idle()
    assert stack.shard.load().forwards - before < 30_000 // BLOCK

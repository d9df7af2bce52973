"""Calls a router with the client on PYTHONPATH, and prints what came back as JSON.

The argument is the router's address.
"""

import asyncio
import json
import sys

from demask import AsyncClient, Client, DemaskError

SUM = [{"role": "user", "content": "What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?"}]
STORY = [{"role": "user", "content": "Tell me a story"}]

GREEDY = {"logprobs": True, "seed": 7, "timeout": 60}
# The demo model is so confident that the seed shows only at a high temperature.
SAMPLED = {**GREEDY, "temperature": 5.0, "max_tokens": 32, "ignore_eos": True}


def describe_ending(ending):
    return {
        "finish_reason": ending.finish_reason,
        "prompt_tokens": ending.usage.prompt_tokens,
        "completion_tokens": ending.usage.completion_tokens,
        "steps": ending.stats.steps,
        "seed": ending.seed,
    }


def describe_reply(reply):
    return {
        "text": reply.text,
        "token_ids": reply.token_ids,
        "logprobs": reply.logprobs,
        "fixed_at": reply.fixed_at,
        **describe_ending(reply),
    }


def describe_stream(events):
    """Joins the events into the shape of a reply."""
    return {
        "text": "".join(event.text for event in events),
        "token_ids": [value for event in events for value in event.token_ids],
        "logprobs": [value for event in events for value in event.logprobs],
        "fixed_at": [value for event in events for value in event.fixed_at],
        **describe_ending(events[-1]),
    }


def describe_draft(draft):
    return {
        "offset": draft.offset,
        "token_ids": list(draft.token_ids),
        "pieces": list(draft.pieces),
        "masked": list(draft.masked),
    }


def refusal_code(client):
    try:
        client.generate(SUM, threshold=-1, timeout=60)
    except DemaskError as error:
        return error.code.name
    return None


async def stream_with_asyncio(address):
    async with AsyncClient(address) as client:
        return [event async for event in client.stream(SUM, **GREEDY)]


def main():
    address = sys.argv[1]
    with Client(address) as client:
        events = list(client.stream(SUM, drafts=True, **GREEDY))
        answers = {
            "unary": describe_reply(client.generate(SUM, **GREEDY)),
            "streamed": describe_stream(events),
            "streamed with asyncio": describe_stream(asyncio.run(stream_with_asyncio(address))),
            "sampled": describe_reply(client.generate(STORY, **SAMPLED)),
            "sampled and streamed": describe_stream(list(client.stream(STORY, **SAMPLED))),
            "another seed": describe_reply(client.generate(STORY, **{**SAMPLED, "seed": 8})),
        }
        prompt_ids = client.tokenize(SUM)
        results = {
            "answers": answers,
            "drafts": [describe_draft(event.draft) for event in events if event.draft],
            "prompt_ids": prompt_ids,
            "prompt_text": client.detokenize(prompt_ids, keep_control_tokens=True),
            "mask_id": client.model_info().mask_id,
            "refusal": refusal_code(client),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()

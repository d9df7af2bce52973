"""The trainer's log-probabilities of an answer, from the canvases that the server decoded it on."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from demask import Reply
from demo.network import Network
from demo.tokenizer import MASK_ID

BLOCK_LENGTH = 32


class Rollout(NamedTuple):
    prompt_ids: list[int]
    reply: Reply  # with its tail


def replayed_logprobs(network: Network, rollouts: list[Rollout], temperature: float) -> Tensor:
    """For each rollout, the sum over its tokens, each scored in the step that wrote it."""
    canvases, targets, owners = [], [], []
    for number, (prompt_ids, reply) in enumerate(rollouts):
        assert reply.tail
        token_ids = torch.tensor(prompt_ids + reply.token_ids + reply.tail.token_ids)
        fixed_at = torch.tensor([-1] * len(prompt_ids) + reply.fixed_at + reply.tail.fixed_at)
        for step in fixed_at[len(prompt_ids) :].unique():
            canvases.append(token_ids.where(fixed_at < step, MASK_ID))
            targets.append(token_ids.where(fixed_at == step, -1))
            owners.append(number)

    # No block sees a later one, so neither later masks nor the padding change anything.
    inputs = pad_sequence(canvases, batch_first=True, padding_value=MASK_ID)
    wanted = pad_sequence(targets, batch_first=True, padding_value=-1)
    positions = torch.arange(inputs.shape[1])
    blocks = positions // BLOCK_LENGTH
    hidden = network(inputs, positions, visible=blocks <= blocks[:, None])

    canvas, position = (wanted >= 0).nonzero().T
    logits = network.lm_head(hidden[canvas, position]) / temperature
    logprobs = logits.log_softmax(-1).gather(1, wanted[canvas, position, None])[:, 0]
    return torch.zeros(len(rollouts)).index_add(0, torch.tensor(owners)[canvas], logprobs)

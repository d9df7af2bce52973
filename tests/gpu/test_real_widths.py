"""Four layers at LLaDA2.0-mini's widths, against plain PyTorch.

The weights have the habits of trained ones.
"""

import random

import pytest
import torch

from demask_shard.kernels import Kernels, reference
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.sources import RandomSource
from demask_shard.models.loading.weights import load_weights
from demask_shard.models.transformer import Transformer
from demask_shard.step.pages import pages_for
from tests.gpu.shapes import MASK_IDS, require_free_memory, shortened
from tests.support.engines import answers, make_engine, request, segment, states_of

pytestmark = pytest.mark.gpu
MASK, BLOCK = MASK_IDS["llada2-mini"], 32
PROMPTS = [
    random.Random(length).choices(range(MASK), k=length)
    for length in (32, 256, 1024, 4096, 12_288, 30_016)
]


@torch.inference_mode()
def roughen(model):
    """Adds embedding outliers, sharp attention and an uneven expert bias.

    All values are exact in bfloat16.
    """
    generator = torch.Generator().manual_seed(0)
    model.tables.embedding[::50, 7] = 300
    model.tables.embedding[25::50, 1300] = -300
    for layer in model.layers:
        head_norms = layer.attention.head_norms
        head_norms.copy_(
            (1.7 + 0.1 * torch.randn(head_norms.shape, generator=generator)).bfloat16()
        )
    for experts in model.expert_layers:
        experts.bias.copy_(0.05 * torch.randn(experts.bias.shape, generator=generator))


@torch.inference_mode()
def plain_logprobs(folder, dtype):
    """[rows, vocabulary] for the first block after each prompt.

    Each comes from one forward on the kernels' twins.
    """
    checkpoint, device = Checkpoint(str(folder)), torch.device("cuda")
    backend = Backend(device=device, dtype=dtype, kernels=Kernels.from_module(reference))
    model = Transformer(
        checkpoint.config, checkpoint.family.describe_layers(checkpoint.config), MASK, backend
    )
    source = RandomSource(checkpoint, MASK, device)
    load_weights(model.weight_copies(source.layout), source)
    roughen(model)
    rows = []
    for prompt in PROMPTS:
        pages = pages_for(len(prompt) + BLOCK)
        states = states_of(model, [segment(0, prompt + [MASK] * BLOCK, range(pages), BLOCK)], pages)
        rows.append(
            reference.linear_float32(states[-BLOCK:], model.tables.head.weight).log_softmax(1).cpu()
        )
    return torch.cat(rows)


def engine_top_tokens(folder, dtype):
    """The top token of the same rows and its log-probability.

    They come from chunked prefill on the kernels and graphs.
    """
    driver = make_engine(
        folder, MASK, device="cuda", dtype=dtype, load_format="random", kv_tokens=65536
    )
    roughen(driver.model)
    results = answers(
        driver, [request(prompt, BLOCK, logprobs=True, rule="fixed", steps=1) for prompt in PROMPTS]
    )
    token_ids = torch.tensor([answer.token_ids for answer in results]).flatten()
    return token_ids, torch.tensor([answer.logprobs for answer in results]).flatten()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_free_memory(30)
    return shortened("llada2-mini", tmp_path_factory.mktemp("model"), layers=4)


@pytest.fixture(scope="module")
def exact(folder):
    return plain_logprobs(folder, torch.float32)


def errors(exact, token_ids, logprobs):
    return (logprobs - exact.gather(1, token_ids[:, None])[:, 0]).abs()


def test_float32_gives_every_top_token_of_a_plain_forward(folder, exact):
    token_ids, logprobs = engine_top_tokens(folder, "float32")
    largest = errors(exact, token_ids, logprobs).max()
    print(
        f"{(token_ids == exact.argmax(1)).sum()} of {len(exact)} top tokens; "
        f"largest error {largest:.5f}"
    )
    assert token_ids.tolist() == exact.argmax(1).tolist()
    assert largest < 0.01


def test_bfloat16_is_as_close_to_float32_as_plain_pytorch_in_bfloat16(folder, exact):
    ours = errors(exact, *engine_top_tokens(folder, "bfloat16")).median()
    plain_logprob, plain_token = plain_logprobs(folder, torch.bfloat16).max(1)
    plain = errors(exact, plain_token, plain_logprob).median()
    print(f"median error {ours:.4f}, and {plain:.4f} in plain PyTorch")
    assert ours < 1.25 * plain

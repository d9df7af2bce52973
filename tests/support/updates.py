"""Checkpoints that differ a little from a reference one, and callers that keep a server busy."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy_checkpoint, random_prompt
from tests.support.engines import answers, make_engine, request

KEY = "trainer's key"
ADMIN = {"DEMASK_ADMIN_KEY": KEY, "GLOO_SOCKET_IFNAME": "lo"}
PROMPTS = [random_prompt(length) for length in (5, 40, 70)]
OPTIONS = {"max_tokens": 48, "rule": "fixed", "steps": 4, "block_length": 16, "logprobs": True}


def tensors_in(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def trained_copy(name, parent, seed):
    """Every weight is moved by some percent."""
    folder = copy_checkpoint(name, parent / f"seed-{seed}")
    generator = torch.Generator().manual_seed(seed)
    for file in sorted(folder.glob("model*.safetensors")):
        tensors = {
            name: (tensor * (1 + 0.1 * torch.randn(tensor.shape, generator=generator))).to(tensor)
            for name, tensor in load_file(file).items()
        }
        save_file(tensors, file)
    return folder


def save_adapter(folder, shapes, rank=4, **config):
    """`shapes` are those of the matrices to adapt, by the names of their modules."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for module, (rows, columns) in shapes.items():
        for part, shape in (("A", (rank, columns)), ("B", (rows, rank))):
            name = f"base_model.model.{module}.lora_{part}.weight"
            tensors[name] = 0.1 * torch.randn(shape, generator=generator)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 8, **config}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def contents(replies):
    return [(reply.token_ids, reply.logprobs) for reply in replies]


def served_answers(client):
    return contents(client.generate(prompt, ignore_eos=True, **OPTIONS) for prompt in PROMPTS)


def assert_same(got, expected, exactly=False):
    """On a CPU, a request's company can move the last bits of its log-probabilities."""
    for (ids, logprobs), (expected_ids, expected_logprobs) in zip(got, expected, strict=True):
        assert ids == expected_ids
        torch.testing.assert_close(logprobs, expected_logprobs, rtol=0, atol=0 if exactly else 1e-3)


def fresh_answers(folder, **options):
    """From an engine that has just loaded the folder."""
    engine = make_engine(folder, **options)
    return contents(answers(engine, [request(prompt, **OPTIONS)])[0] for prompt in PROMPTS)


@contextmanager
def steady_load(calls):
    """Repeats each call in a thread of its own. Gives the list to which their results are added."""
    results = []
    is_over = threading.Event()

    def repeat(call):
        while not is_over.is_set():
            results.append(call())

    with ThreadPoolExecutor(len(calls)) as threads:
        running = [threads.submit(repeat, call) for call in calls]
        try:
            yield results
        finally:
            is_over.set()
            for each in running:
                each.result()

"""Train the demo model with the block-diffusion objective: `python -m demo.train --output DIR`."""

import argparse
import itertools
import time
from collections.abc import Iterable
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from demask_common.cores import usable_cores
from demo import tasks
from demo.lessons import Lesson, lessons
from demo.network import VOCAB_SIZE, Network, load_network, save_network
from demo.template import render_prompt
from demo.tokenizer import (
    END_OF_TEXT_ID,
    END_OF_TURN,
    MASK_ID,
    build_tokenizer,
    save_tokenizer,
    with_lesson_words,
)

BLOCK = 32
BLOCKS = 8  # The few lessons that need more are left out.
CANVAS = BLOCKS * BLOCK
SPARE_IDS = 16  # Like published models, it has more ids than its tokenizer.

Batch = tuple[Tensor, Tensor, Tensor]
"""Clean ids, the same ids with masks, and each position's share of the loss.

All are [batch, CANVAS].
"""


class Batches(Dataset[Batch]):
    """Fresh examples for every step, generated from the step's number."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size

    def __getitem__(self, step: int) -> Batch:
        clean = torch.full((self.size, CANVAS), END_OF_TEXT_ID)
        generated = torch.zeros(self.size, CANVAS, dtype=torch.bool)
        encoded = (self._encode(lesson) for lesson in lessons(seed=step))
        fitting = ((ids, given) for ids, given in encoded if given < len(ids) <= CANVAS)
        for row, (ids, given) in enumerate(itertools.islice(fitting, self.size)):
            clean[row, : len(ids)] = torch.tensor(ids)
            # A decoder fills whole blocks, so the padding of the reply's last block is learned too.
            generated[row, given : len(ids) + -len(ids) % BLOCK] = True
        masked = generated & draw_masks(self.size)
        # Averaging within each block stands for the objective's 1 / (mask rate) weight.
        by_block = masked.view(self.size, BLOCKS, BLOCK)
        weights = (by_block / by_block.sum(-1, keepdim=True).clamp(min=1)).flatten(1)
        return clean, clean.masked_fill(masked, MASK_ID), weights / weights.sum()

    def _encode(self, lesson: Lesson) -> tuple[list[int], int]:
        """The ids of the prompt and the reply, and how many of them are given and not learned."""
        prompt = self.tokenizer.encode(render_prompt(lesson.messages, lesson.tools)).ids
        reply = self.tokenizer.encode(lesson.reply + END_OF_TURN).ids
        given = len(prompt)
        if lesson.usual_reply not in (None, lesson.reply):
            usual = self.tokenizer.encode(lesson.usual_reply).ids
            differs = [own != other for own, other in zip(reply, usual, strict=False)]
            given += differs.index(True) + 1
        return prompt + reply, given


def draw_masks(rows: int) -> Tensor:
    """Positions to mask, [rows, CANVAS], with a pattern of its own for every block.

    Besides uniform noise, the patterns cover what a decoder meets: untouched blocks, and blocks
    filled from the left.
    """
    per_block = (rows, BLOCKS, 1)
    rate = (1.5 * torch.rand(per_block)).clamp(max=1)
    filled = torch.randint(BLOCK, per_block) * (torch.rand(per_block) < 0.4)
    return ((torch.rand(rows, BLOCKS, BLOCK) < rate) & (torch.arange(BLOCK) >= filled)).flatten(1)


def paired_layout(device: torch.device) -> tuple[Tensor, Tensor]:
    """Positions and visibility for a clean canvas followed by its noisy copy.

    Each block sees itself and the clean blocks before it, so one forward trains all blocks as they
    are decoded.
    """
    columns = torch.arange(2 * CANVAS, device=device)
    positions = columns % CANVAS
    same_block = columns[:, None] // BLOCK == columns // BLOCK
    earlier_clean_block = (columns < CANVAS) & (positions // BLOCK < positions[:, None] // BLOCK)
    return positions, same_block | earlier_clean_block


def embed_numbers(network: Network, tokenizer: Tokenizer) -> None:
    """Start number tokens from waves of their value.

    Order and sums then need not be found from scratch.
    """
    ids = [tokenizer.token_to_id(str(number)) for number in tasks.NUMBERS]
    periods = torch.tensor([400, 200, 141, 100, 71, 50, 35, 25, 18, 13, 10, 7, 5, 3.7, 2.9, 2.3])
    angles = 2 * torch.pi * torch.tensor(tasks.NUMBERS)[:, None] / periods
    waves = torch.cat([angles.cos(), angles.sin()], dim=1)  # [number, 2 * period]
    for table in (network.word_embeddings.weight.data, network.lm_head.weight.data):
        # The spread has unit variance.
        spread = waves @ torch.randn(waves.shape[1], table.shape[1]) / len(periods) ** 0.5
        table[ids] = table.std() * spread + 0.3 * table[ids]


def build_optimizers(network: Network) -> list[torch.optim.Optimizer]:
    """Muon for the layers' matrices; AdamW for embeddings, head, routers and norms."""
    matrices = {
        module.weight: None for module in network.layers.modules() if isinstance(module, nn.Linear)
    }
    others = [parameter for parameter in network.parameters() if parameter not in matrices]
    return [
        torch.optim.Muon(list(matrices), lr=0.008, weight_decay=0.05),
        torch.optim.AdamW(others, lr=0.003, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def train(network: Network, batches: Iterable[Batch], seconds: float, device: torch.device) -> None:
    """Train for `seconds`, counted from the end of the first step because that step compiles."""
    optimizers = build_optimizers(network)
    positions, visible = paired_layout(device)
    started = progress = 0.0
    for step, batch in enumerate(batches, start=1):
        clean, noisy, weights = (tensor.to(device, non_blocking=True) for tensor in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            hidden = network(torch.cat([clean, noisy], dim=1), positions, visible)
            logits = network.lm_head(hidden[:, CANVAS:])
            losses = functional.cross_entropy(
                logits.flatten(0, 1), clean.flatten(), reduction="none"
            )
        loss = losses @ weights.flatten()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimizer in optimizers:
            # Warm up, hold, then fall to zero just as the time runs out.
            optimizer.param_groups[0]["lr"] = optimizer.defaults["lr"] * min(
                step / 100, 1, (1 - progress) / 0.7
            )
            optimizer.step()
            optimizer.zero_grad()
        started = started or time.monotonic()
        progress = (time.monotonic() - started) / seconds
        if step == 1 or step % 250 == 0 or progress >= 1:
            print(f"step {step:5}  {progress * seconds:4.0f} s  loss {loss.item():.4f}", flush=True)
        if progress >= 1:
            return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--output", type=Path, required=True, help="folder to write the checkpoint to"
    )
    parser.add_argument(
        "--seconds", type=float, default=300, help="training time; the default suits an H100"
    )
    parser.add_argument("--start-from", type=Path, help="a checkpoint whose training to go on with")
    parser.add_argument("--batch-size", type=int, default=144, help="examples per step")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer = with_lesson_words(build_tokenizer(VOCAB_SIZE), VOCAB_SIZE - SPARE_IDS)
    network = Network()
    embed_numbers(network, tokenizer)
    if arguments.start_from:
        load_network(network, arguments.start_from)
    network.to(device)
    if device.type == "cuda":
        # Layers of one kind share their compiled code, which keeps compilation short.
        for layer in network.layers:
            layer.compile()
    batches = DataLoader(
        Batches(tokenizer, arguments.batch_size),
        batch_size=None,
        sampler=itertools.count(),
        num_workers=min(12, usable_cores() // 2),
        pin_memory=device.type == "cuda",
    )
    train(network, batches, arguments.seconds, device)
    save_network(network, arguments.output, pad_token_id=END_OF_TEXT_ID)
    save_tokenizer(tokenizer, arguments.output)


if __name__ == "__main__":
    main()

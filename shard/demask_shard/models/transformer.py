"""The transformer that every family shares. Each rank runs its share of it, and all get the same states."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demask_shard.kernels import Kernels
from demask_shard.kernels.batch import AttentionWork, RowBatch, TokenBatch
from demask_shard.kernels.experts import Choices
from demask_shard.models.config import ModelConfig
from demask_shard.models.parallel import Split
from demask_shard.models.weights import Ffn, Layer, Moe, Weights

PIECE_LOGITS = 60 << 20  # the most in one piece of the head: 384 rows of LLaDA2's vocabulary
ROW_TILE = 128  # a piece costs as much as if its rows were rounded up to a multiple of this


class Cache(NamedTuple):
    """What the model remembers between steps, by slot."""

    kv: Tensor  # [layers, 2, slots, K, d]
    kept: Tensor | None  # [slots + 1, D] expected embeddings, for smoothing; the last row takes writes to NO_SLOT


class Transformer:
    def __init__(
        self, config: ModelConfig, weights: Weights, kernels: Kernels, mask_id: int | None, split: Split
    ) -> None:
        self.config, self.weights, self.kernels, self.split = config, weights, kernels, split
        self.device, self.dtype = weights.embedding.device, weights.embedding.dtype
        self._kv_heads = max(1, config.num_kv_heads // split.ranks)
        self._first_id = split.part(config.vocab_size).start
        self.tile_tokens = kernels.tile_tokens(config.num_heads // split.ranks // self._kv_heads)
        self._mask_id = -1 if mask_id is None else mask_id
        self._rotary = _rotary_table(config).to(self.device)
        held = max((len(layer.mlp.down.values) for layer in weights.layers if isinstance(layer.mlp, Moe)), default=0)
        # [layers, held experts] how many tokens each expert took in the last forward
        self.expert_load = torch.zeros(config.num_layers, held, dtype=torch.int32, device=self.device)

    def forward(self, batch: TokenBatch, cache: Cache) -> Tensor:
        """Writes the batch's KV to the cache, and returns its normalised final states, [T, D]."""
        weights, norm, eps, join = self.weights, self.kernels.add_rms_norm, self.config.norm_eps, self._join
        self.expert_load.zero_()
        work = self.kernels.divide_attention(batch, self._kv_heads)
        residual = self.kernels.blend_inputs(self._embed(batch.token_ids), weights.mask_embedding, cache.kept, batch)
        update: Tensor | Choices = torch.zeros_like(residual)
        for layer, kv, load in zip(weights.layers, cache.kv, self.expert_load, strict=True):
            update = join(self._attention(norm(update, residual, layer.attention_norm, eps), layer, kv, batch, work))
            update = join(self._mlp(norm(update, residual, layer.mlp_norm, eps), layer.mlp, load, batch))
        return norm(update, residual, weights.final_norm, eps)

    def _join(self, part: Tensor | Choices) -> Tensor | Choices:
        """Adds up all ranks' parts of an update."""
        if self.split.ranks == 1:
            return part
        return self.split.sum(self.kernels.sum_choices(part) if isinstance(part, Choices) else part)

    def _embed(self, token_ids: Tensor) -> Tensor:
        table = self.weights.embedding
        if self.split.ranks == 1:
            return F.embedding(token_ids, table)
        rows = token_ids - self._first_id
        held_rows = rows.clamp(0, len(table) - 1)
        return self.split.sum(F.embedding(held_rows, table).masked_fill_((rows != held_rows)[:, None], 0))

    def _attention(self, x: Tensor, layer: Layer, kv: Tensor, batch: TokenBatch, work: AttentionWork) -> Tensor:
        # One name for all three, so that each is freed as soon as the next exists.
        heads = F.linear(x, layer.qkv).unflatten(1, (-1, self.config.head_dim))
        heads = self.kernels.rotate_and_store(heads, layer.qk_norm, self.config.norm_eps, self._rotary, kv, batch)
        heads = self.kernels.attend(heads, kv, batch, work)
        return F.linear(heads.flatten(1), layer.attention_output)

    def _mlp(self, x: Tensor, mlp: Ffn | Moe, load: Tensor, batch: TokenBatch) -> Tensor | Choices:
        if isinstance(mlp, Ffn):
            return F.linear(self.kernels.gated_silu(F.linear(x, mlp.gate_up)), mlp.down)
        routing = self.kernels.route(self.kernels.linear_float32(x, mlp.router), mlp.bias, mlp.rule, batch.slots, load)
        return self.kernels.run_experts(x, mlp.gate_up, mlp.down, routing)

    def logits(self, states: Tensor) -> Tensor:
        """For this rank's part of the vocabulary. They never leave it."""
        return self.kernels.linear_float32(states, self.weights.head)

    def predict(self, states: Tensor, rows: RowBatch, greedy: bool, kept: Tensor | None) -> Iterator[Tensor]:
        """One Summary per row, in pieces. `greedy` says that no row has a temperature or a bias.

        Given `kept`, it also stores there each row's expected embedding, softmax · E.
        """
        tiles, most_tiles = math.ceil(len(rows.tokens) / ROW_TILE), PIECE_LOGITS // len(self.weights.head) // ROW_TILE
        size = math.ceil(tiles / math.ceil(tiles / max(1, most_tiles))) * ROW_TILE  # even: each reads the whole head
        for start in range(0, len(rows.tokens), size):
            piece: RowBatch = RowBatch._make([*(column[start : start + size] for column in rows[:-1]), rows.biases])
            yield self._predict_piece(states.index_select(0, piece.tokens), piece, greedy, kept)

    def _predict_piece(self, states: Tensor, rows: RowBatch, greedy: bool, kept: Tensor | None) -> Tensor:
        ids = self._first_id, self._mask_id
        if greedy and kept is None:
            return self._merge(self.kernels.summarize_greedily(states, self.weights.head, *ids))
        logits = self.logits(states)
        summaries = self._merge(self.kernels.summarize_logits(logits, rows, *ids))
        if kept is not None:
            probabilities = logits.sub_(summaries[:, :1]).exp_().to(self.dtype)
            kept[rows.keep_slots] = self.split.sum(probabilities @ self.weights.embedding)
        return summaries

    def _merge(self, summaries: Tensor) -> Tensor:
        """Joins all ranks' summaries of their parts of the vocabulary."""
        return summaries if self.split.ranks == 1 else self.kernels.merge_summaries(self.split.gather(summaries))

    def new_cache(self, slots: int, smoothing: bool) -> Cache:
        kv = self.weights.embedding.new_empty(self._kv_shape(slots))
        return Cache(kv, kv.new_empty(slots + 1, self.config.hidden_size) if smoothing else None)

    def cache_bytes_per_slot(self, smoothing: bool) -> int:
        return (math.prod(self._kv_shape(1)) + smoothing * self.config.hidden_size) * self.dtype.itemsize

    def _kv_shape(self, slots: int) -> tuple[int, ...]:
        return (self.config.num_layers, 2, slots, self._kv_heads, self.config.head_dim)


def _rotary_table(config: ModelConfig) -> Tensor:
    """[positions, 2, pairs] cosines and sines, rounded in float32 as the models' own code rounds them."""
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, config.rotary_dim, 2).float() / config.rotary_dim)
    angles = torch.outer(torch.arange(config.max_positions).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1)

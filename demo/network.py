"""A small LLaDA2 mixture of experts, laid out for training.

It is exported in the form of a published checkpoint.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional

VOCAB_SIZE = 1024
HIDDEN_SIZE = 192
LAYERS = 6
DENSE_LAYERS = 1
HEADS = 6
KV_HEADS = 2
HEAD_DIM = 32
ROTARY_DIM = 16
ROPE_THETA = 1000  # Low, so that most of the eight frequencies turn within a few hundred positions.
NORM_EPS = 1e-6
DENSE_WIDTH = 512
EXPERT_WIDTH = 64
EXPERTS = 8
EXPERTS_PER_TOKEN = 2
GROUPS = 4
GROUPS_PER_TOKEN = 2
ROUTED_SCALE = 2.5
BIAS_STEP = 3e-4


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query_key_value = nn.Linear(HIDDEN_SIZE, (HEADS + 2 * KV_HEADS) * HEAD_DIM, bias=False)
        self.query_layernorm = nn.RMSNorm(HEAD_DIM, NORM_EPS)
        self.key_layernorm = nn.RMSNorm(HEAD_DIM, NORM_EPS)
        self.dense = nn.Linear(HEADS * HEAD_DIM, HIDDEN_SIZE, bias=False)
        # With unit gains, scores stay under sqrt(HEAD_DIM): too flat to single out one position
        # among hundreds.
        nn.init.constant_(self.query_layernorm.weight, 1.4)
        nn.init.constant_(self.key_layernorm.weight, 1.4)

    def forward(self, x: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        # The heads are [batch, head, length, dim].
        heads = self.query_key_value(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2)
        query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        query = _rotate(self.query_layernorm(query.float()), angles)
        key = _rotate(self.key_layernorm(key.float()), angles)
        key, value = (shared.repeat_interleave(HEADS // KV_HEADS, dim=1) for shared in (key, value))
        mixed = functional.scaled_dot_product_attention(query, key, value, attn_mask=visible)
        output: Tensor = self.dense(mixed.transpose(1, 2).flatten(2))
        return output


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(HIDDEN_SIZE, 2 * width, bias=False)
        self.down = nn.Linear(width, HIDDEN_SIZE, bias=False)

    def forward(self, x: Tensor, channel_weights: Tensor | float = 1.0) -> Tensor:
        gate, up = self.gate_up(x).chunk(2, dim=-1)
        output: Tensor = self.down(functional.silu(gate) * up * channel_weights)
        return output

    def published(self, prefix: str = "", channels: slice = slice(None)) -> dict[str, Tensor]:
        gate, up = self.gate_up.weight.chunk(2)
        return {
            f"{prefix}gate_proj.weight": gate[channels],
            f"{prefix}up_proj.weight": up[channels],
            f"{prefix}down_proj.weight": self.down.weight[:, channels],
        }


class MixtureOfExperts(nn.Module):
    """The routed experts, then the shared one, side by side in one wide feed-forward.

    At this size it is faster to run every expert and give the unchosen ones weight zero than to
    dispatch tokens.
    """

    expert_bias: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Parameter(0.02 * torch.randn(EXPERTS, HIDDEN_SIZE))
        self.experts = FeedForward((EXPERTS + 1) * EXPERT_WIDTH)
        self.register_buffer("expert_bias", torch.zeros(EXPERTS))

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            scores = functional.linear(x.float(), self.router).sigmoid()  # [batch, length, expert]
        weights = scores * self._choose(scores.detach())
        weights = ROUTED_SCALE * weights / (weights.sum(-1, keepdim=True) + 1e-20)
        with_shared = functional.pad(weights, (0, 1), value=1.0)
        output: Tensor = self.experts(x, with_shared.repeat_interleave(EXPERT_WIDTH, dim=-1))
        return output

    def _choose(self, scores: Tensor) -> Tensor:
        """Mark each token's experts. In training, also move the bias towards an even load."""
        grouped = (scores + self.expert_bias).unflatten(-1, (GROUPS, -1))
        open_groups = _is_top((grouped * _is_top(grouped, 2)).sum(-1), GROUPS_PER_TOKEN)
        chosen = _is_top(
            grouped.masked_fill(~open_groups[..., None], -torch.inf).flatten(-2), EXPERTS_PER_TOKEN
        )
        if self.training:
            load = chosen.float().mean((0, 1))
            self.expert_bias.add_(BIAS_STEP * (load.mean() - load).sign())
        return chosen

    def published(self) -> dict[str, Tensor]:
        tensors = {"gate.weight": self.router, "gate.expert_bias": self.expert_bias}
        prefixes = [f"experts.{index}." for index in range(EXPERTS)] + ["shared_experts."]
        for index, prefix in enumerate(prefixes):
            tensors |= self.experts.published(
                prefix, slice(index * EXPERT_WIDTH, (index + 1) * EXPERT_WIDTH)
            )
        return tensors


class Layer(nn.Module):
    def __init__(self, dense: bool) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(HIDDEN_SIZE, NORM_EPS)
        self.attention = Attention()
        self.post_attention_layernorm = nn.RMSNorm(HIDDEN_SIZE, NORM_EPS)
        self.mlp = FeedForward(DENSE_WIDTH) if dense else MixtureOfExperts()

    def forward(self, hidden: Tensor, angles: Tensor, visible: Tensor) -> Tensor:
        hidden = hidden + self.attention(self.input_layernorm(hidden), angles, visible)
        output: Tensor = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return output

    def published(self) -> dict[str, Tensor]:
        tensors = {
            name: tensor
            for name, tensor in self.state_dict().items()
            if not name.startswith("mlp.")
        }
        return tensors | {f"mlp.{name}": tensor for name, tensor in self.mlp.published().items()}


class Network(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.word_embeddings = nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.layers = nn.ModuleList(Layer(dense=index < DENSE_LAYERS) for index in range(LAYERS))
        self.norm = nn.RMSNorm(HIDDEN_SIZE, NORM_EPS)
        self.lm_head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, bias=False)
        nn.init.normal_(self.word_embeddings.weight, std=0.3)

    def forward(self, ids: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
        """The input of `lm_head` for `ids` [batch, length].

        Column i attends to column j where `visible[i, j]`.
        """
        frequencies = ROPE_THETA ** -(
            torch.arange(0, ROTARY_DIM, 2, device=ids.device) / ROTARY_DIM
        )
        angles = positions[:, None] * frequencies  # [length, ROTARY_DIM / 2]
        hidden = self.word_embeddings(ids)
        for layer in self.layers:
            hidden = layer(hidden, angles, visible)
        output: Tensor = self.norm(hidden)
        return output

    def published(self) -> dict[str, Tensor]:
        """Every tensor under the name that LLaDA2 checkpoints give it."""
        tensors: dict[str, Tensor] = {
            "model.word_embeddings.weight": self.word_embeddings.weight,
            "model.norm.weight": self.norm.weight,
            "lm_head.weight": self.lm_head.weight,
        }
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Layer)
            tensors |= {
                f"model.layers.{index}.{name}": tensor for name, tensor in layer.published().items()
            }
        return tensors


@torch.no_grad()
def load_network(network: Network, directory: Path) -> None:
    """Copy a checkpoint's weights in. If it has a smaller vocabulary, the other rows stay."""
    stored = load_file(directory / "model.safetensors")
    for name, tensor in network.published().items():
        tensor[: len(stored[name])] = stored[name]


def save_network(network: Network, directory: Path, pad_token_id: int) -> None:
    """Write `config.json` and, in bfloat16, `model.safetensors`."""
    tensors = {
        name: tensor.detach().cpu().bfloat16().contiguous()
        for name, tensor in network.published().items()
    }
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    (directory / "config.json").write_text(
        json.dumps(_published_config(pad_token_id), indent=2) + "\n"
    )


def _published_config(pad_token_id: int) -> dict[str, object]:
    return {
        "architectures": ["LLaDA2MoeModelLM"],
        "attention_dropout": 0.0,
        "dtype": "bfloat16",
        "embedding_dropout": 0.0,
        "first_k_dense_replace": DENSE_LAYERS,
        "head_dim": HEAD_DIM,
        "hidden_act": "silu",
        "hidden_size": HIDDEN_SIZE,
        "initializer_range": 0.02,
        "intermediate_size": DENSE_WIDTH,
        "max_position_embeddings": 2048,
        "max_window_layers": LAYERS,
        "model_type": "llada2_moe",
        "moe_intermediate_size": EXPERT_WIDTH,
        "moe_router_enable_expert_bias": True,
        "n_group": GROUPS,
        "norm_head": False,
        "norm_softmax": False,
        "norm_topk_prob": True,
        "num_attention_heads": HEADS,
        "num_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS_PER_TOKEN,
        "num_hidden_layers": LAYERS,
        "num_key_value_heads": KV_HEADS,
        "num_shared_experts": 1,
        "output_dropout": 0.0,
        "output_router_logits": False,
        "pad_token_id": pad_token_id,
        "partial_rotary_factor": ROTARY_DIM / HEAD_DIM,
        "rms_norm_eps": NORM_EPS,
        "rope_scaling": None,
        "rope_theta": ROPE_THETA,
        "rotary_dim": ROTARY_DIM,
        "routed_scaling_factor": ROUTED_SCALE,
        "router_dtype": "fp32",
        "score_function": "sigmoid",
        "sliding_window": 4096,
        "tie_word_embeddings": False,
        "topk_group": GROUPS_PER_TOKEN,
        "transformers_version": "4.57.1",
        "use_bias": False,
        "use_cache": False,
        "use_qkv_bias": False,
        "use_rmsnorm": True,
        "use_sliding_window": False,
        "using_split_qkv_in_self_attention": False,
        "vocab_size": VOCAB_SIZE,
    }


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    u, v, rest = x.split([ROTARY_DIM // 2, ROTARY_DIM // 2, HEAD_DIM - ROTARY_DIM], dim=-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([u * cos - v * sin, v * cos + u * sin, rest], dim=-1)


def _is_top(values: Tensor, count: int) -> Tensor:
    """Mark the `count` largest along the last axis.

    Unlike `topk`, comparing all pairs fuses when compiled.
    """
    return (values[..., None, :] > values[..., :, None]).sum(-1) < count

"""DiffusionGemma's text path. It has no mask, and its layers are in models/gemma.py."""

from collections.abc import Container
from dataclasses import replace
from typing import Any

from demask_shard.models.config import GemmaConfig, ModelConfig, MoeConfig
from demask_shard.models.families.family import Family, KnownToken
from demask_shard.models.families.llama_layout import attention_under
from demask_shard.models.loading.config_reader import ConfigReader
from demask_shard.models.loading.layout import (
    AttentionLayout,
    ConditioningLayout,
    FfnLayout,
    GemmaLayerLayout,
    LayerLayout,
    Layout,
    MoeLayout,
    Stored,
)
from demask_shard.models.specs import FeedForwardSpec, LayerSpec, RotarySpec, uniform_layers

SLIDING, GLOBAL = "sliding_attention", "full_attention"
DECODER = "model.decoder"
ENCODER = "model.encoder"


def read_config(whole: ConfigReader) -> ModelConfig:
    whole.count("canvas_length")
    config = whole.section("text_config")
    for reader in (whole, config):
        reader.expect("tie_word_embeddings", True)
        reader.refuse("rope_scaling")
    config.refuse("attention_bias", "num_kv_shared_layers", "hidden_size_per_layer_input")
    config.expect("hidden_activation", "gelu_pytorch_tanh")
    config.expect("use_bidirectional_attention", "vision")
    rope = _rope_of(config, SLIDING, "default")
    rope.expect("partial_rotary_factor", 1)
    return ModelConfig(
        vocab_size=config.count("vocab_size"),
        hidden_size=config.count("hidden_size"),
        num_layers=config.count("num_hidden_layers"),
        num_heads=config.count("num_attention_heads"),
        num_kv_heads=config.count("num_key_value_heads"),
        head_dim=config.count("head_dim"),
        rotary_dim=config.count("head_dim"),
        rope_theta=rope.positive("rope_theta"),
        norm_eps=config.get("rms_norm_eps", float),
        qk_norm=True,
        ffn_size=config.count("intermediate_size"),
        max_positions=config.count("max_position_embeddings"),
        tied_head=True,
        moe=MoeConfig(
            num_experts=config.count("num_experts"),
            top_k=config.count("top_k_experts"),
            expert_size=config.count("moe_intermediate_size"),
            sigmoid=False,
            normalize=True,
            gains=True,
            activation="gelu",
        ),
        logit_cap=config.positive("final_logit_softcapping", 30.0),
        gemma=_read_layer_kinds(config),
    )


def _read_layer_kinds(config: ConfigReader) -> GemmaConfig:
    kinds = config.items_of("layer_types")
    is_known = all(kind in (SLIDING, GLOBAL) for kind in kinds)
    if not is_known or len(kinds) != config.count("num_hidden_layers") or kinds[-1] != GLOBAL:
        violation = f"must give each layer {SLIDING} or {GLOBAL}, and the last layer {GLOBAL}"
        raise config.error("layer_types", violation)
    global_layers = tuple(layer for layer, kind in enumerate(kinds) if kind == GLOBAL)

    kv_heads, head_dim = _global_head_shape(config, global_layers)
    if config.count("num_attention_heads") % kv_heads or head_dim % 2:
        violation = f"does not fit global layers with {kv_heads} key/value heads of {head_dim}"
        raise config.error("num_attention_heads", violation)
    rope = _rope_of(config, GLOBAL, "proportional")
    return GemmaConfig(
        window=config.count("sliding_window"),
        global_layers=global_layers,
        global_kv_heads=kv_heads,
        global_head_dim=head_dim,
        global_rope_theta=rope.positive("rope_theta"),
        global_turning_pairs=int(rope.positive("partial_rotary_factor", 1.0) * head_dim // 2),
    )


def _global_head_shape(config: ConfigReader, global_layers: tuple[int, ...]) -> tuple[int, int]:
    """The number and the size of a global layer's key/value heads."""
    if "per_layer_config" not in config:
        return config.count("num_global_key_value_heads"), config.count("global_head_dim")

    # Recent releases of transformers save, by layer, what differs from the sliding layers.
    usual = config.count("num_key_value_heads"), config.count("head_dim")
    shapes = dict.fromkeys(range(config.count("num_hidden_layers")), usual)
    overrides = config.section("per_layer_config")
    for key in overrides:
        layer = overrides.section(key)
        if not key.isdecimal() or set(layer) - {"num_key_value_heads", "head_dim"}:
            raise overrides.error(key, "must be a layer's number, and may change only its heads")
        kv_heads = layer.count("num_key_value_heads", usual[0])
        shapes[int(key)] = kv_heads, layer.count("head_dim", usual[1])
    global_shape = shapes[global_layers[0]]
    for number, shape in shapes.items():
        if shape != (global_shape if number in global_layers else usual):
            raise config.error("per_layer_config", "must give all layers of one type one shape")
    return global_shape


def _rope_of(config: ConfigReader, layer_type: str, rope_type: str) -> ConfigReader:
    rope = config.section("rope_parameters").section(layer_type)
    rope.expect("rope_type", rope_type, default="default")
    rope.expect("factor", 1)
    return rope


def describe_layers(config: ModelConfig) -> list[LayerSpec]:
    gemma = config.gemma
    assert gemma
    usual = replace(uniform_layers(config)[0].attention, value_norm=True, score_scale=1.0)
    sliding = replace(usual, window=gemma.window)
    rotary = RotarySpec(
        channels=gemma.global_head_dim,
        theta=gemma.global_rope_theta,
        max_positions=config.max_positions,
        turning_pairs=gemma.global_turning_pairs,
    )
    wide = replace(
        usual, kv_heads=gemma.global_kv_heads, head_dim=gemma.global_head_dim, rotary=rotary
    )
    dense = FeedForwardSpec(config.ffn_size, activation="gelu")
    return [
        LayerSpec(wide if layer in gemma.global_layers else sliding, dense)
        for layer in range(config.num_layers)
    ]


def layout(config: ModelConfig, names: Container[str]) -> Layout:
    layers = [_layer(config, number, names) for number in range(config.num_layers)]
    text_path = Layout.around(
        layers,
        config,
        embedding=f"{DECODER}.embed_tokens.weight",
        norm=f"{DECODER}.norm.weight",
        head="lm_head.weight",
    )
    prefix = f"{DECODER}.self_conditioning"
    conditioning = ConditioningLayout(
        norm=Stored.whole(f"{prefix}.pre_norm.weight", config.hidden_size),
        mlp=FfnLayout.under(prefix, config.hidden_size, config.ffn_size),
    )
    vision = (f"{ENCODER}.vision_tower.", f"{ENCODER}.embed_vision.")
    return text_path._replace(conditioning=conditioning, skipped=vision)


def _layer(config: ModelConfig, number: int, names: Container[str]) -> LayerLayout:
    prefix = f"{DECODER}.layers.{number}"

    def norm(name: str) -> Stored:
        return Stored.whole(f"{prefix}.{name}.weight", config.hidden_size)

    return LayerLayout(
        attention_norm=norm("input_layernorm"),
        attention=_attention(f"{prefix}.self_attn", config, number),
        mlp_norm=norm("pre_feedforward_layernorm"),
        mlp=FfnLayout.under(f"{prefix}.mlp", config.hidden_size, config.ffn_size),
        gemma=GemmaLayerLayout(
            experts=_experts(prefix, config, names),
            attention_output_norm=norm("post_attention_layernorm"),
            dense_output_norm=norm("post_feedforward_layernorm_1"),
            router_norm=Stored.whole(f"{prefix}.router.scale", config.hidden_size),
            experts_input_norm=norm("pre_feedforward_layernorm_2"),
            experts_output_norm=norm("post_feedforward_layernorm_2"),
            output_norm=norm("post_feedforward_layernorm"),
            encoder_scalar=Stored.whole(
                f"{ENCODER}.language_model.layers.{number}.layer_scalar", 1
            ),
            decoder_scalar=Stored.whole(f"{prefix}.layer_scalar", 1),
        ),
    )


def _attention(prefix: str, config: ModelConfig, number: int) -> AttentionLayout:
    gemma = config.gemma
    assert gemma
    if number not in gemma.global_layers:
        return attention_under(prefix, config)
    head_dim = gemma.global_head_dim
    wide = replace(
        config, num_kv_heads=gemma.global_kv_heads, head_dim=head_dim, rotary_dim=head_dim
    )
    stored = attention_under(prefix, wide)
    # A global layer makes its values with the keys' projection.
    return stored._replace(value=stored.key)


def _experts(prefix: str, config: ModelConfig, names: Container[str]) -> MoeLayout:
    assert config.moe
    count, width = config.moe.num_experts, config.moe.expert_size
    hidden_size = config.hidden_size
    if f"{prefix}.experts.gate_up_proj" not in names:  # unmerged, as in the FP8 release
        experts = [
            FfnLayout.under(f"{prefix}.experts.{e}", hidden_size, width) for e in range(count)
        ]
    else:
        gate_up = Stored.whole(f"{prefix}.experts.gate_up_proj", count, 2 * width, hidden_size)
        down = Stored.whole(f"{prefix}.experts.down_proj", count, hidden_size, width)
        experts = [FfnLayout(gate_up[e, :width], gate_up[e, width:], down[e]) for e in range(count)]
    return MoeLayout(
        router=Stored.whole(f"{prefix}.router.proj.weight", count, hidden_size),
        experts=tuple(experts),
        gains=Stored.whole(f"{prefix}.router.per_expert_scale", count),
    )


def read_defaults(generation: ConfigReader) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    for key in ("max_denoising_steps", "stability_threshold"):
        if key in generation:
            defaults[key] = generation.get(key, int)
    for key in ("t_max", "t_min", "confidence_threshold"):
        if key in generation:
            defaults[key] = generation.get(key, float)
    if "sampler_config" in generation:
        sampler = generation.section("sampler_config")
        sampler.expect("_cls_name", "EntropyBoundSamplerConfig")
        defaults["entropy_bound"] = sampler.get("entropy_bound", float)
    return defaults


FAMILY = Family(
    name="gemma",
    recognizes=lambda config: config.get("model_type", str) == "diffusion_gemma",
    read_config=read_config,
    layout=layout,
    loop="canvas",
    mask=None,
    stops=(KnownToken("<eos>", 1), KnownToken("<turn|>", 106), KnownToken("<|tool_response>", 50)),
    published_vocab_size=262144,
    block_length_key="canvas_length",
    fixed_block_length=True,
    describe_layers=describe_layers,
    read_defaults=read_defaults,
)

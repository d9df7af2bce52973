"""Checkpoints that are stored in FP8, against twins that hold each weight times its scale."""

import json
import logging
import re
import shutil
from functools import cache
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from demask_common.errors import StartupError
from demask_shard.engine import backend_choice
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels import kernels_for
from demask_shard.kernels.weights import FP8, WeightFormat
from demask_shard.models.gemma import Gemma
from demask_shard.models.layers.backend import Backend
from demask_shard.models.loading import chunks, read_ahead
from demask_shard.models.loading.checkpoint import SINGLE_FILE, Checkpoint
from demask_shard.models.loading.quantization import MODELOPT_FILE
from demask_shard.models.loading.read_ahead import CPU, read_chunks
from demask_shard.models.loading.sources import SafetensorsSource
from demask_shard.models.loading.weights import load_weights
from demask_shard.models.transformer import Transformer
from demask_shard.parallel.split import Split
from demask_shard.sglang_engine.folder import SglangCheckpoint
from demask_shard.sglang_engine.weights import SglangWeights
from tests.support.checkpoints import (
    CHECKPOINTS,
    DATA,
    MASK,
    edit_weights,
    random_prompt,
    reference_flags,
)
from tests.support.engines import fingerprint_of, logits_of, make_engine, request, run
from tests.support.servers import Stack

MODELS = ["llada2", "llada2_merged", "sdar_moe", "gemma", "sdar"]
# Tables and routers, which published checkpoints leave as they are.
USUALLY_EXEMPT = r"embed|wte|head|\.gate\.|router"
QKV = "model.layers.1.attention.query_key_value.weight"
MERGED_DOWN = "model.layers.1.mlp.experts.down_proj"


def compressed_tensors(**weights):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"} | weights
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


class Recipe(NamedTuple):
    """How a checkpoint is quantized. A side of None makes a tile span the matrix."""

    config: dict | None  # None stands for ModelOpt's own file.
    tile: tuple[int | None, int | None]
    suffix: str = "_scale"
    scale_dtype: torch.dtype = torch.float32


def in_blocks(rows, columns):
    config = {"quant_method": "fp8", "weight_block_size": [rows, columns]}
    return Recipe(config, (rows, columns), "_scale_inv")


ROWS = Recipe(compressed_tensors(), (1, None), scale_dtype=torch.bfloat16)
BLOCKS = in_blocks(24, 20)  # These divide few of the tiny models' sizes.
MODELOPT = Recipe(None, (None, None))
RECIPES = {"rows": ROWS, "blocks": BLOCKS, "modelopt": MODELOPT}


def quantized(tensor, recipe):
    """Returns FP8 values, their scales as a file holds them, and the product of the two."""
    *stack, rows, columns = tensor.shape
    tile_rows, tile_columns = recipe.tile[0] or rows, recipe.tile[1] or columns
    padded = torch.nn.functional.pad(tensor, (0, -columns % tile_columns, 0, -rows % tile_rows))
    tiles = padded.unflatten(-1, (-1, tile_columns)).unflatten(-3, (-1, tile_rows))
    # The largest value stays below FP8's 448 even if its scale is rounded down.
    scales = (tiles.abs().amax((-1, -3)).float().clamp_min(1e-6) / 400).to(recipe.scale_dtype)
    spread = scales.float().repeat_interleave(tile_rows, -2).repeat_interleave(tile_columns, -1)
    spread = spread[..., :rows, :columns]
    values = (tensor / spread).to(FP8)
    if recipe.tile == (None, None):
        scales = scales.view(stack)
    return values, scales, values.float() * spread


@cache
def tensors_of(name):
    tensors = {}
    for path in Checkpoint(str(DATA / name)).weight_files():
        tensors |= load_file(path)
    if name == "gemma":
        unmerge_experts(tensors)
    return tensors


def unmerge_experts(tensors):
    for name in [name for name in tensors if name.endswith("experts.gate_up_proj")]:
        prefix = name.removesuffix(".gate_up_proj")
        gates, ups = tensors.pop(name).chunk(2, dim=1)
        stacks = {"gate": gates, "up": ups, "down": tensors.pop(f"{prefix}.down_proj")}
        for kind, stack in stacks.items():
            for expert, matrix in enumerate(stack):
                tensors[f"{prefix}.{expert}.{kind}_proj.weight"] = matrix.clone()


def write_config(folder, name, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    config = json.loads((DATA / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def write_modelopt_file(folder, algorithm):
    (folder / MODELOPT_FILE).write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))


def make_pair(parent, name, recipe, exempt=USUALLY_EXEMPT):
    """Returns the folders of an FP8 checkpoint and of its twin."""
    stored, expanded = dict(tensors_of(name)), dict(tensors_of(name))
    for key, tensor in list(stored.items()):
        if tensor.ndim > 1 and not (exempt and re.search(exempt, key)):
            # Merged experts' scales have no "_inv", whatever their tiles.
            suffix = recipe.suffix if tensor.ndim == 2 else "_scale"
            stored[key], stored[key + suffix], expanded[key] = quantized(tensor, recipe)
    folder = write_config(parent / "fp8", name, quantization_config=recipe.config)
    if recipe.config is None:
        write_modelopt_file(folder, "FP8")
    twin = write_config(parent / "twin", name)
    save_file(stored, folder / SINGLE_FILE)
    save_file(expanded, twin / SINGLE_FILE)
    return folder, twin


def load(folder, **options):
    checkpoint = Checkpoint(str(folder))
    mask_id = MASK if checkpoint.family.mask else None
    return load_model(checkpoint, mask_id, EngineOptions(device="cpu", **options))


def weights_of(loaded, folder):
    return loaded.model.weight_copies(SafetensorsSource(Checkpoint(str(folder))).layout)


def assert_same_weights(copies, expected_copies, dtype=torch.float32):
    for (actual, stored), (expected, _) in zip(copies, expected_copies, strict=True):
        assert torch.equal(actual.read(dtype), expected.read(dtype)), stored


def assert_loads_as_twin(folder, twin, **options):
    loaded = load(folder, **options)
    expected = weights_of(load(twin, **options), twin)
    assert_same_weights(weights_of(loaded, folder), expected, loaded.model.backend.dtype)
    return loaded


def expert_dtypes(loaded):
    layers = loaded.model.expert_layers
    return {matrix.values.dtype for layer in layers for matrix in (layer.gate_up, layer.down)}


def dense_dtypes(loaded):
    attentions = loaded.model.attentions
    return {each.weight.values.dtype for layer in attentions for each in (layer.qkv, layer.output)}


def digest_of(folder):
    return read_chunks(SafetensorsSource(Checkpoint(str(folder))).chunks())


@pytest.mark.parametrize("layout", RECIPES)
@pytest.mark.parametrize("name", MODELS)
def test_weights_equal_the_twins_and_layers_stay_8_bit_where_that_is_exact(tmp_path, name, layout):
    folder, twin = make_pair(tmp_path, name, RECIPES[layout])
    assert Checkpoint(str(folder)).is_fp8
    assert not Checkpoint(str(twin)).is_fp8
    loaded = assert_loads_as_twin(folder, twin)
    expected = {torch.float32 if layout == "blocks" else FP8}
    assert dense_dtypes(loaded) == expected
    assert name == "sdar" or expert_dtypes(loaded) == expected


@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name not in MODELS])
def test_every_other_family_loads(tmp_path, name):
    assert_loads_as_twin(*make_pair(tmp_path, name, BLOCKS), dtype="bfloat16")


@pytest.mark.parametrize(
    "recipe",
    [
        Recipe({"quant_method": "modelopt", "quant_algo": "FP8"}, (None, None)),
        Recipe({"quant_method": "fp8", "activation_scheme": "static"}, (None, None)),
        Recipe(compressed_tensors(strategy="tensor"), (None, None)),
        Recipe(compressed_tensors(strategy="block", block_structure=[16, 48]), (16, 48)),
    ],
)
def test_other_spellings_of_the_layouts_load(tmp_path, recipe):
    assert_loads_as_twin(*make_pair(tmp_path, "llada2_merged", recipe))


def test_logits_equal_the_twins_and_the_experts_take_less_memory(tmp_path):
    loaded, twin = map(load, make_pair(tmp_path, "llada2", ROWS))
    prompt = random_prompt(64)
    assert torch.equal(logits_of(loaded.model, prompt, 32), logits_of(twin.model, prompt, 32))
    assert loaded.weight_bytes < twin.weight_bytes


def loaded_share(folder, split, expert_format):
    checkpoint = Checkpoint(str(folder))
    config = checkpoint.config
    backend = Backend(
        device=CPU,
        dtype=torch.float32,
        kernels=kernels_for(CPU),
        split=split,
        expert_format=expert_format,
        dense_format=expert_format
        if expert_format is WeightFormat.FP8_ROWS
        else WeightFormat.PLAIN,
    )
    kind, mask_id = (Gemma, None) if config.gemma else (Transformer, MASK)
    model = kind(config, checkpoint.family.describe_layers(config), mask_id, backend)
    source = SafetensorsSource(checkpoint)
    copies = model.weight_copies(source.layout)
    load_weights(copies, source)
    return copies


@pytest.mark.slow
@settings(max_examples=40)
@given(
    name=st.sampled_from([*MODELS, "llada_moe_fused"]),
    recipe=st.sampled_from([ROWS, MODELOPT])
    | st.builds(in_blocks, st.integers(1, 130), st.integers(1, 130)),
    chunk_values=st.integers(1000, 20_000),
    span_bytes=st.integers(1, 100_000),
    expert_format=st.sampled_from(WeightFormat),
    data=st.data(),
)
def test_any_rank_gets_the_twins_values_however_blocks_ranks_and_reads_cut_them(
    tmp_path_factory, name, recipe, chunk_values, span_bytes, expert_format, data
):
    parent = tmp_path_factory.mktemp("pair")
    folder, twin = make_pair(parent, name, recipe, exempt=None)
    tp = data.draw(st.sampled_from([2, 4]))
    ep = 1 if name == "sdar" else data.draw(st.sampled_from([1, 2, tp]))
    split = Split(data.draw(st.integers(0, tp - 1)), tp, ep)
    with (
        patch.object(chunks, "CHUNK_VALUES", chunk_values),
        patch.object(read_ahead, "SPAN_BYTES", span_bytes),
    ):
        copies = loaded_share(folder, split, expert_format)
    # Only blocks are rounded again on their way into 8-bit rows.
    twin_format = WeightFormat.PLAIN if recipe in (ROWS, MODELOPT) else expert_format
    assert_same_weights(copies, loaded_share(twin, split, twin_format))
    shutil.rmtree(parent)


@pytest.mark.parametrize("recipe", [ROWS, BLOCKS])
def test_a_rank_and_a_chunk_may_begin_inside_a_block(tmp_path, monkeypatch, recipe):
    folder, twin = make_pair(tmp_path, "llada2_merged", recipe, exempt=None)
    split = Split(rank=3, ranks=4, expert_groups=2)
    expected = loaded_share(twin, split, WeightFormat.PLAIN)
    monkeypatch.setattr(chunks, "CHUNK_VALUES", 29 * 64)  # 29 rows of most matrices
    expert_format = WeightFormat.FP8_ROWS if recipe is ROWS else WeightFormat.PLAIN
    assert_same_weights(loaded_share(folder, split, expert_format), expected)


def test_exempt_experts_are_not_rounded_unless_the_flag_asks(tmp_path, caplog):
    folder, twin = make_pair(tmp_path, "llada2_merged", ROWS, exempt="shared_experts")
    with caplog.at_level(logging.INFO):
        exact = assert_loads_as_twin(folder, twin)
    assert expert_dtypes(exact) == {torch.float32}
    assert "expanded, because model.layers.1.mlp.shared_experts.gate_proj.weight" in caplog.text

    rounded = load(folder, quantization="fp8")
    assert expert_dtypes(rounded) == {FP8}
    assert rounded.digest != exact.digest
    pairs = zip(weights_of(rounded, folder), weights_of(exact, folder), strict=True)
    for (actual, stored), (expected, _) in pairs:
        is_same = torch.equal(actual.read(torch.float32), expected.read(torch.float32))
        assert is_same == ("shared_experts" not in stored.name), stored


def test_one_exempt_projection_expands_the_dense_layers_alone(tmp_path, caplog):
    folder, twin = make_pair(tmp_path, "llada2_merged", ROWS, exempt="layers.1.attention.dense")
    with caplog.at_level(logging.INFO):
        loaded = assert_loads_as_twin(folder, twin)
    assert (dense_dtypes(loaded), expert_dtypes(loaded)) == ({torch.float32}, {FP8})
    assert "dense layers are expanded, because model.layers.1.attention.dense" in caplog.text


def test_the_flag_rounds_the_experts_of_a_checkpoint_in_blocks(tmp_path):
    folder, twin = make_pair(tmp_path, "llada2_merged", BLOCKS)
    rounded = assert_loads_as_twin(folder, twin, quantization="fp8")
    assert expert_dtypes(rounded) == {FP8}
    assert rounded.digest != load(folder).digest


def test_the_flag_changes_nothing_where_the_experts_are_stored_in_rows(tmp_path):
    folder, twin = make_pair(tmp_path, "llada2_merged", ROWS)
    flagged = load(folder, quantization="fp8")
    assert_same_weights(weights_of(flagged, folder), weights_of(load(twin), twin))
    assert flagged.digest == load(folder).digest


def test_a_device_without_fp8_expands_the_experts_of_the_same_model(tmp_path, monkeypatch):
    folder, twin = make_pair(tmp_path, "llada2_merged", ROWS)
    digest = load(folder).digest
    monkeypatch.setattr(backend_choice, "_runs_fp8", lambda device: False)
    expanded = assert_loads_as_twin(folder, twin)
    assert expert_dtypes(expanded) == {torch.float32}
    assert dense_dtypes(expanded) == {torch.float32}
    assert expanded.digest == digest


@pytest.mark.parametrize(("recipe", "dtype"), [(ROWS, FP8), (BLOCKS, torch.float32)])
def test_random_weights_need_only_the_config(tmp_path, recipe, dtype):
    write_config(tmp_path, "llada2", quantization_config=recipe.config)
    loaded = load(tmp_path, load_format="random")
    assert expert_dtypes(loaded) == {dtype}
    assert logits_of(loaded.model, random_prompt(32), 32).isfinite().all()


def test_a_tied_pair_that_is_saved_as_the_head_keeps_its_scales(tmp_path):
    folder, twin = make_pair(tmp_path, "sdar", ROWS, exempt="embed")
    for each, quantization in ((folder, ROWS.config), (twin, None)):
        write_config(each, "sdar", quantization_config=quantization, tie_word_embeddings=True)
        edit_weights(each, lambda tensors: tensors.pop("model.embed_tokens.weight"))
    assert_loads_as_twin(folder, twin)


def test_scales_of_activations_are_accepted_logged_once_and_not_hashed(tmp_path, caplog):
    folder, _ = make_pair(tmp_path, "llada2_merged", MODELOPT)
    digest = digest_of(folder)
    names = ["attention.dense.input_scale", "attention.k_scale", "attention.v_scale"]
    unused = {f"model.layers.0.{name}": torch.tensor(0.5) for name in names}
    edit_weights(folder, lambda tensors: tensors.update(unused))
    with caplog.at_level(logging.INFO):
        assert load(folder).digest == digest
    assert caplog.text.count("3 scale(s) of activations or of the KV cache") == 1


@pytest.mark.parametrize("layout", RECIPES)
def test_the_digest_covers_values_and_scales_but_not_the_layout_of_the_files(tmp_path, layout):
    recipe = RECIPES[layout]
    folder, _ = make_pair(tmp_path / "merged", "llada2_merged", recipe)
    unmerged, _ = make_pair(tmp_path / "unmerged", "llada2", recipe)
    digests = [digest_of(folder)]
    assert digest_of(unmerged) == digests[0]
    for name in (QKV, QKV + recipe.suffix, f"{MERGED_DOWN}_scale"):

        def flip_last_bit(tensors, name=name):
            tensors[name].view(-1).view(torch.uint8)[-1] ^= 1

        edit_weights(folder, flip_last_bit)
        digests.append(digest_of(folder))
    assert len(set(digests)) == len(digests)


def test_the_digest_covers_a_block_size_that_leaves_the_scales_shapes_alone(tmp_path):
    folder, _ = make_pair(tmp_path, "sdar", in_blocks(128, 128))
    digests = set()
    for tile in ((128, 128), (129, 128), (128, 129)):
        write_config(folder, "sdar", quantization_config=in_blocks(*tile).config)
        digests.add(digest_of(folder))
    assert len(digests) == 3


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        *(
            ({"quant_method": method}, f'quant_method = "{method}" is not supported')
            for method in ("awq", "gptq", "bitsandbytes", "mxfp4", "mxfp8", "fbgemm_fp8")
        ),
        ({"bits": 4}, "has no quantization_config.quant_method"),
        ("fp8", "quantization_config must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "store_dtype": "mxfp4"}, "mxfp4"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two positive integers"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "two positive integers"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "modelopt"}, "has no quantization_config.quant_algo"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (compressed_tensors() | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (compressed_tensors() | {"format": "int-quantized"}, "int-quantized"),
        (compressed_tensors() | {"config_groups": {}}, "quantizes no weights"),
        (compressed_tensors() | {"transform_config": {"u": "hadamard"}}, "transform_config"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-bitmask"}}, "bitmask"),
        (compressed_tensors(type="int"), 'type = "int"'),
        (compressed_tensors(num_bits=4), "num_bits = 4"),
        (compressed_tensors(symmetric=False), "symmetric = false"),
        (compressed_tensors(strategy="group", group_size=32), 'strategy = "group"'),
    ],
)
def test_other_formats_are_refused_by_name_from_the_config_alone(tmp_path, quantization, named):
    write_config(tmp_path, "llada2", quantization_config=quantization)
    with pytest.raises(StartupError, match=named):
        Checkpoint(str(tmp_path))


def test_other_formats_are_refused_wherever_they_are_declared(tmp_path):
    modelopt = write_config(tmp_path / "modelopt", "llada2")
    write_modelopt_file(modelopt, "NVFP4")
    with pytest.raises(StartupError, match=f'{MODELOPT_FILE}: quantization.quant_algo = "NVFP4"'):
        Checkpoint(str(modelopt))

    text_config = json.loads((DATA / "gemma" / "config.json").read_text())["text_config"]
    text_config["quantization_config"] = {"quant_method": "awq"}
    nested = write_config(tmp_path / "nested", "gemma", text_config=text_config)
    with pytest.raises(StartupError, match=r"text_config\.quantization_config.*awq"):
        Checkpoint(str(nested))


@pytest.mark.parametrize(
    ("recipe", "name", "tensor", "named"),
    [
        (ROWS, f"{QKV}_scale", None, f"lacks its scales, {QKV}_scale"),
        (BLOCKS, f"{MERGED_DOWN}_scale", None, f"lacks its scales, {MERGED_DOWN}_scale"),
        (ROWS, f"{QKV}_scale", torch.ones(1, 512), f"{QKV}_scale has shape [1, 512]"),
        (BLOCKS, f"{QKV}_scale_inv", torch.ones(21, 3), "[21, 3], but the config implies [22, 4]"),
        (BLOCKS, f"{MERGED_DOWN}_scale", torch.ones(3, 2), f"{MERGED_DOWN}_scale has shape"),
        (ROWS, f"{QKV}_scale", torch.ones(512, 1).byte(), f"{QKV}_scale is stored as U8"),
        (ROWS, f"{QKV}_scale_inv", torch.ones(512, 1), f"such as {QKV}_scale_inv"),
        (ROWS, f"{QKV}_zero_point", torch.ones(512, 1), f"such as {QKV}_zero_point"),
        (ROWS, QKV, torch.ones(512, 64), f"such as {QKV}_scale"),
        (ROWS, QKV, torch.ones(512, 64).to(torch.float8_e5m2), f"{QKV} is stored as F8_E5M2"),
        (ROWS, "model.norm.weight", torch.ones(64).to(FP8), "model.norm.weight is stored as FP8"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused_by_name(tmp_path, recipe, name, tensor, named):
    def edit(tensors):
        tensors.pop(name, None)
        if tensor is not None:
            tensors[name] = tensor

    folder, _ = make_pair(tmp_path, "llada2_merged", recipe)
    edit_weights(folder, edit)
    with pytest.raises(StartupError, match=re.escape(named)):
        load(folder)


def test_a_config_that_declares_fp8_over_plain_weights_is_refused(tmp_path):
    folder, _ = make_pair(tmp_path, "sdar", ROWS, exempt=".")
    with pytest.raises(StartupError, match="declares FP8 weights, but no weight is stored as FP8"):
        load(folder)


@pytest.mark.parametrize("layout", RECIPES)
def test_sglang_takes_an_fp8_checkpoint_as_it_is_stored(tmp_path, layout):
    folder, _ = make_pair(tmp_path, "sdar", RECIPES[layout])
    checkpoint = SglangCheckpoint(str(folder))
    assert not checkpoint.native
    assert SglangWeights(checkpoint).digest() != digest_of(folder)


@pytest.mark.slow
def test_two_ranks_behind_a_router_answer_as_the_twin_does(tmp_path):
    folder, twin = make_pair(tmp_path, "llada2", ROWS)
    prompt, decoding = random_prompt(21), {"block_length": 32, "threshold": 0.9}
    with Stack(**reference_flags(folder, tp=2)) as stack:
        reply = stack.client.generate(prompt, max_tokens=24, ignore_eos=True, **decoding)
        assert stack.shard.log.count("the experts stay in 8 bits") == 1
        assert stack.shard.fingerprint() == fingerprint_of(folder)
    assert [reply.token_ids] == run(make_engine(twin), [request(prompt, 24, **decoding)])

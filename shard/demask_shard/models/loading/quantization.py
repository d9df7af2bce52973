"""What a checkpoint's config says about quantization. Only FP8 (E4M3) weights are supported.

The lists of exempt modules are not read, because each tensor's dtype tells whether it is quantized.
"""

import json
from typing import NamedTuple

from demask_shard.models.loading.config_reader import ConfigReader

MODELOPT_FILE = "hf_quant_config.json"
METHODS = ("fp8", "compressed-tensors", "modelopt")
# The formats of compressed-tensors that can hold plain 8-bit floats.
UNPACKED_FORMATS = ("float-quantized", "naive-quantized", "mixed-precision")

Tile = tuple[int, int]  # the rows and the columns of a block of weights that share a scale


class Fp8Scheme(NamedTuple):
    """The kinds of scale that a checkpoint's matrices may have."""

    by_rows: bool  # one scale for each row, or one for all rows
    tile: Tile | None = None


def read_fp8_scheme(config: ConfigReader, modelopt: ConfigReader | None) -> Fp8Scheme | None:
    """None if the checkpoint is not quantized. `modelopt` is its MODELOPT_FILE, if it has one."""
    config.refuse("compression_config")  # the key of early releases of compressed-tensors
    if modelopt is not None:
        _check_modelopt(modelopt)
    section = _find_section(config)
    if section is None:
        return None if modelopt is None else Fp8Scheme(by_rows=True)

    # ModelOpt does not always name itself.
    implied_method = "modelopt" if "quant_algo" in section else None
    method = _one_of(section, "quant_method", METHODS, implied_method)
    if method == "fp8":
        return _read_fp8_method(section)
    if method == "compressed-tensors":
        return _read_compressed_tensors(section)
    if modelopt is None or "quant_algo" in section:
        _check_modelopt(section)
    return Fp8Scheme(by_rows=True)


def _find_section(config: ConfigReader) -> ConfigReader | None:
    """An empty section counts as absent. A multimodal model may keep it with its text model."""
    if "quantization_config" in config:
        section = config.section("quantization_config")
        if list(section):
            return section
    if "text_config" in config:
        return _find_section(config.section("text_config"))
    return None


def _check_modelopt(config: ConfigReader) -> None:
    settings = config.section("quantization") if "quantization" in config else config
    _one_of(settings, "quant_algo", ("FP8",))


def _read_fp8_method(section: ConfigReader) -> Fp8Scheme:
    section.expect("fmt", "e4m3")
    # These keys announce experts of 4 bits in a checkpoint that is otherwise FP8.
    section.expect("store_dtype", "fp8")
    section.expect("expert_dtype", "fp8")
    if "weight_block_size" not in section:
        return Fp8Scheme(by_rows=True)
    return Fp8Scheme(by_rows=False, tile=_read_tile(section, "weight_block_size"))


def _read_compressed_tensors(section: ConfigReader) -> Fp8Scheme:
    _one_of(section, "format", UNPACKED_FORMATS, default="float-quantized")
    section.refuse("transform_config")  # Rotated weights need rotated activations.
    if "sparsity_config" in section:
        section.section("sparsity_config").expect("format", "dense")

    groups = section.section("config_groups")
    by_rows = False
    tiles = set()
    for name in groups:
        group = groups.section(name)
        _one_of(group, "format", UNPACKED_FORMATS, default="float-quantized")
        if "weights" not in group:  # It quantizes activations only.
            continue
        weights = group.section("weights")
        weights.expect("type", "float", default="int")
        weights.expect("num_bits", 8)
        weights.expect("symmetric", True)
        if _one_of(weights, "strategy", ("channel", "tensor", "block")) == "block":
            tiles.add(_read_tile(weights, "block_structure"))
        else:
            by_rows = True

    if len(tiles) > 1:  # The shape of a tensor's scales could fit more than one of them.
        raise section.error("config_groups", "has several block sizes, which is not supported")
    if not tiles and not by_rows:
        raise section.error("config_groups", "quantizes no weights, which is not supported")
    return Fp8Scheme(by_rows, tile=tiles.pop() if tiles else None)


def _read_tile(config: ConfigReader, key: str) -> Tile:
    sizes = config.items_of(key)
    counts = [size for size in sizes if type(size) is int and size > 0]
    if len(sizes) != 2 or len(counts) != 2:
        raise config.error(key, f"must be two positive integers, not {json.dumps(sizes)}")
    return counts[0], counts[1]


def _one_of(
    config: ConfigReader, key: str, supported: tuple[str, ...], default: str | None = None
) -> str:
    value = config.get(key, str, default)
    if value not in supported:
        choices = " or ".join(map(json.dumps, supported))
        raise config.error(key, f"= {json.dumps(value)} is not supported, only {choices}")
    return value

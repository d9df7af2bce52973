"""Which tile an expert product takes: what `demask tune` found for this card, or else a default."""

import json
import math
import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch
import triton

from demask_common.errors import StartupError
from demask_shard.kernels.cuda.tiles import PersistentTile, Tile, device_info
from demask_shard.kernels.weights import WeightFormat

ExpertTile = Tile | PersistentTile
# Each tile applies up to that mean load, in tokens per expert.
Table = list[tuple[float, ExpertTile]]


class Product(NamedTuple):
    """All that a tile's speed depends on, besides the card and the load."""

    format: WeightFormat
    shape: tuple[int, ...]  # of one expert's matrix. Their number hardly matters.
    gated: bool


# These are the fastest for LLaDA2.0-mini on an H100. The key says whether the product is gated.
# Tiles for FP8 need 64 outputs and four warps at least. With less, Triton multiplies with another
# instruction that rounds otherwise, and a token's bits would depend on the size of its step.
DEFAULT_TABLES: dict[tuple[WeightFormat, bool], Table] = {
    (WeightFormat.PLAIN, True): [
        (3.5, Tile(16, 64, 128, 4, 3)),
        (21, Tile(64, 64, 64, 4, 3)),
        (142, Tile(128, 64, 64, 4, 3)),
        (math.inf, Tile(128, 128, 64, 8, 4)),
    ],
    (WeightFormat.PLAIN, False): [
        (3.5, Tile(16, 128, 64, 4, 3)),
        (21, Tile(64, 128, 64, 4, 3)),
        (math.inf, Tile(128, 128, 64, 4, 3)),
    ],
    (WeightFormat.PACKED, True): [
        (2, Tile(16, 64, 256, 4, 2)),
        (72, Tile(64, 64, 256, 4, 2)),
        (math.inf, Tile(128, 128, 128, 8, 3)),
    ],
    (WeightFormat.PACKED, False): [
        (11, Tile(32, 128, 256, 4, 2)),
        (45, Tile(64, 128, 128, 4, 3)),
        (math.inf, Tile(128, 128, 64, 4, 3)),
    ],
    (WeightFormat.FP8_ROWS, True): [
        (11, Tile(16, 64, 256, 4, 3)),
        (45, Tile(64, 64, 128, 4, 3)),
        (math.inf, Tile(128, 64, 128, 4, 3)),
    ],
    (WeightFormat.FP8_ROWS, False): [
        (2, Tile(16, 128, 128, 4, 3)),
        (11, Tile(32, 64, 128, 4, 3)),
        (90, Tile(64, 128, 128, 8, 3)),
        (math.inf, Tile(128, 128, 128, 4, 3)),
    ],
}
PERSISTENT_PACKED_TABLE: Table = [
    (90, PersistentTile(tokens=64, inputs=128)),
    (math.inf, PersistentTile(tokens=128, inputs=128)),
]
# These replace DEFAULT_TABLES on cards that run the persistent kernel. For LLaDA2.0-mini's
# other products, the portable kernel is about as fast.
PERSISTENT_TABLES: dict[tuple[WeightFormat, bool], Table] = {
    (WeightFormat.PACKED, True): PERSISTENT_PACKED_TABLE,
    (WeightFormat.PACKED, False): PERSISTENT_PACKED_TABLE,
    (WeightFormat.FP8_ROWS, False): [
        (2, Tile(16, 128, 128, 4, 3)),
        (21, Tile(32, 64, 128, 4, 3)),
        (math.inf, PersistentTile(tokens=128, inputs=128)),
    ],
}
FLOAT32_TILE = Tile(64, 32, 32, 4, 1)


def suits_persistent_kernel(shape: tuple[int, ...], device: torch.device) -> bool:
    """The kernel copies 16 bytes at a time, and an FP8 input is one byte."""
    _, inputs = shape
    return inputs % 16 == 0 and device_info(device).runs_persistent_kernels


def default_tile(product: Product, mean_load: float, device: torch.device) -> ExpertTile:
    tables = DEFAULT_TABLES
    if suits_persistent_kernel(product.shape, device):
        tables = tables | PERSISTENT_TABLES
    return _look_up(tables[product.format, product.gated], mean_load)


def choose_tile(product: Product, mean_load: float, device: torch.device) -> ExpertTile:
    table = _tuned_table(product, device) if device.type == "cuda" else None
    return _look_up(table, mean_load) if table else default_tile(product, mean_load, device)


def save_table(product: Product, device: torch.device, table: Table) -> Path:
    path = _path_of(product, device)
    path.parent.mkdir(parents=True, exist_ok=True)
    # A shard that starts meanwhile must not read half a file.
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(table) + "\n")
    draft.replace(path)
    _tuned_table.cache_clear()
    return path


def _look_up(table: Table, mean_load: float) -> ExpertTile:
    _, last = table[-1]
    return next((tile for limit, tile in table if mean_load <= limit), last)


@cache
def _tuned_table(product: Product, device: torch.device) -> Table | None:
    path = _path_of(product, device)
    try:
        return [(float(limit), _tile_of(sizes)) for limit, sizes in json.loads(path.read_text())]
    except FileNotFoundError:
        return None
    except (OSError, TypeError, ValueError) as error:
        raise StartupError(f"cannot read the tiles in {path} ({error}): delete it") from None


def _tile_of(sizes: list[int]) -> ExpertTile:
    if not all(int(size) > 0 for size in sizes):
        raise ValueError(f"{sizes} is no tile")
    kind = PersistentTile if len(sizes) == len(PersistentTile._fields) else Tile
    return kind(*map(int, sizes))


def _path_of(product: Product, device: torch.device) -> Path:
    """It lies among the compiled kernels, so that whoever keeps those keeps the tiles too."""
    card = re.sub(r"\W+", "-", torch.cuda.get_device_name(device))
    shape = "x".join(map(str, product.shape))
    name = f"{'gated' if product.gated else 'down'}-{product.format.name.lower()}-{shape}.json"
    return Path(triton.knobs.cache.dir, "demask-tiles", card, triton.__version__, name)

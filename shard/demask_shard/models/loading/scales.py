"""The scales of a checkpoint's FP8 matrices. A weight is its stored value times its scale."""

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from demask_common.errors import StartupError
from demask_shard.models.loading.files import FLOATS, SavedTensor
from demask_shard.models.loading.quantization import Fp8Scheme

# What follows a matrix's name in the name of its scales. Despite its name, the second multiplies.
SCALE_SUFFIXES = ("_scale", "_scale_inv")
# The scales of activations and of the KV cache. Merged experts' follow an underscore.
ACTIVATION_SCALE = re.compile(r"([._](input|output|activation)|\.(q|k|v|kv|prob))_scale$")


class Scales(NamedTuple):
    """A grid of scales over a matrix, or over each of a stack of merged experts.

    The last tile along either axis may be cut short.
    """

    name: str
    grid: SavedTensor  # [matrices * tiles down, tiles across]
    matrix_rows: int
    tile_rows: int
    tile_columns: int | None  # None if a row has one scale

    def read(self, rows: range) -> Tensor:
        """The scales of rows that lie in one matrix, as float32 [rows, tiles across]."""
        matrix, first_row = divmod(rows.start, self.matrix_rows)
        assert first_row + len(rows) <= self.matrix_rows
        tiles_down = math.ceil(self.matrix_rows / self.tile_rows)
        tile_of_row = torch.arange(first_row, first_row + len(rows), device="cpu") // self.tile_rows
        grid_rows = matrix * tiles_down + tile_of_row
        needed = range(int(grid_rows[0]), int(grid_rows[-1]) + 1)
        return self.grid.read(needed).float()[grid_rows - needed.start]


def find_scales(name: str, tensors: Mapping[str, SavedTensor], scheme: Fp8Scheme) -> Scales:
    """The scales of the FP8 tensor of that name, with their type and shape checked."""
    shape = tensors[name].shape
    if len(shape) < 2:
        raise StartupError(f"tensor {name} is stored as FP8, which only matrices may be")
    candidates = [name + suffix for suffix in SCALE_SUFFIXES]
    scale_name = next((each for each in candidates if each in tensors), None)
    if scale_name is None:
        raise StartupError(
            f"tensor {name} is stored as FP8, but the checkpoint lacks its scales, "
            f"{' or '.join(candidates)}"
        )
    saved = tensors[scale_name]
    if saved.dtype not in FLOATS:
        raise StartupError(
            f"tensor {scale_name} is stored as {saved.dtype}, "
            f"but scales must be one of {', '.join(FLOATS)}"
        )

    tiles = _tiles_by_shape(shape, scheme)
    if saved.shape not in tiles:
        expected = " or ".join(str(list(each)) for each in tiles)
        raise StartupError(
            f"tensor {scale_name} has shape {list(saved.shape)}, but the config implies {expected}"
        )
    tile_rows, tile_columns = tiles[saved.shape]
    tiles_across = saved.shape[-1] if tile_columns else 1
    grid = saved._replace(shape=(math.prod(saved.shape) // tiles_across, tiles_across))
    return Scales(scale_name, grid, shape[-2], tile_rows, tile_columns)


def _tiles_by_shape(
    shape: tuple[int, ...], scheme: Fp8Scheme
) -> dict[tuple[int, ...], tuple[int, int | None]]:
    """Each shape that a tensor's scales may have, with the rows and columns that one covers."""
    *stack, rows, columns = shape
    tiles: dict[tuple[int, ...], tuple[int, int | None]] = {}
    if scheme.tile:
        tile_rows, tile_columns = scheme.tile
        grid = (math.ceil(rows / tile_rows), math.ceil(columns / tile_columns))
        tiles[*stack, *grid] = (min(tile_rows, rows), min(tile_columns, columns))
    if scheme.by_rows:
        for per_row in ((rows, 1), (rows,)):
            tiles[*stack, *per_row] = (1, None)
        for per_matrix in ((), (1,), (1, 1)):
            tiles[*stack, *per_matrix] = (rows, None)
    return tiles


def expand(values: Tensor, scales: Tensor, tile_columns: int | None, first_column: int) -> Tensor:
    """Multiplies FP8 values, [rows, columns], by their rows' scales, in float32.

    The values begin at `first_column` of their matrix, which may lie inside a tile.
    """
    if tile_columns is None:
        return values.float().mul_(scales)
    columns = torch.arange(first_column, first_column + values.shape[1], device=values.device)
    return values.float().mul_(scales.index_select(1, columns // tile_columns))

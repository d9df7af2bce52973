"""The tables that `demask tune` keeps."""

from types import SimpleNamespace

import pytest
import torch
import triton

from demask_common.errors import StartupError
from demask_shard.kernels.cuda import expert_tiles
from demask_shard.kernels.cuda.expert_tiles import Product, choose_tile, default_tile, save_table
from demask_shard.kernels.cuda.tiles import H100, PersistentTile, Tile, device_info
from demask_shard.kernels.weights import WeightFormat

CARD = torch.device("cuda", 0)
PRODUCT = Product(WeightFormat.PLAIN, (64, 128), gated=True)
SMALL, LARGE = Tile(16, 64, 64, 4, 2), PersistentTile(128, 64)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A card / 80 GB")
    monkeypatch.setattr(expert_tiles, "device_info", lambda _: H100)
    return save_table(PRODUCT, CARD, [(2.0, SMALL), (50.0, LARGE)])


def test_a_table_serves_its_own_product_at_every_load_and_no_other(saved, tmp_path):
    assert saved.is_relative_to(tmp_path)
    assert [choose_tile(PRODUCT, load, CARD) for load in (0.1, 2, 3, 999)] == 2 * [SMALL] + 2 * [
        LARGE
    ]
    for change in ({"gated": False}, {"shape": (64, 256)}, {"format": WeightFormat.PACKED}):
        other = PRODUCT._replace(**change)
        assert choose_tile(other, 1, CARD) == default_tile(other, 1, CARD)


@pytest.mark.parametrize("text", ["[", "{", "[[1, [16]]]", "[[1, [16, 0]]]", "[[1, null]]", "7"])
def test_a_damaged_table_is_named(saved, text):
    saved.write_text(text)
    with pytest.raises(StartupError, match=f"cannot read the tiles in {saved}"):
        choose_tile(PRODUCT, 1, CARD)


@pytest.mark.parametrize(
    ("runs_them", "inputs", "kind"),
    [(True, 704, PersistentTile), (True, 88, Tile), (False, 704, Tile)],
)
def test_the_persistent_kernel_needs_its_card_and_aligned_rows(
    monkeypatch, runs_them, inputs, kind
):
    card = H100._replace(runs_persistent_kernels=runs_them)
    monkeypatch.setattr(expert_tiles, "device_info", lambda _: card)
    product = Product(WeightFormat.FP8_ROWS, (256, inputs), gated=False)
    assert type(default_tile(product, 100, CARD)) is kind


@pytest.mark.parametrize(
    ("major", "release", "runs_them", "warns"),
    [(9, "3.6.0", True, False), (9, "3.60.0", False, True), (8, "3.7.0", False, False)],
)
def test_the_log_tells_when_triton_costs_a_card_its_persistent_kernels(
    monkeypatch, caplog, major, release, runs_them, warns
):
    card = SimpleNamespace(major=major, multi_processor_count=1, shared_memory_per_block_optin=1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(triton, "__version__", release)
    assert device_info.__wrapped__(CARD).runs_persistent_kernels == runs_them
    assert (f"under Triton {release}" in caplog.text) == warns

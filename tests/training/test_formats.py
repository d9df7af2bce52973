"""Updates and sleep under each split and weight format, on the CPU and on a GPU."""

import pytest
from safetensors.torch import save_file

from demask import Admin
from tests.support.checkpoints import reference_flags
from tests.support.servers import Stack
from tests.support.updates import (
    ADMIN,
    KEY,
    assert_same,
    served_answers,
    steady_load,
    tensors_in,
    trained_copy,
)

NAME = "llada_moe"
WAYS = {
    "two packed ranks": {"tp": 2, "dtype": "bfloat16", "pack_weights": True},
    "fp8": {"dtype": "bfloat16", "quantization": "fp8"},
}
DEVICES = [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]


def with_an_outlier(folder):
    """One row then spans too many exponents to be packed."""
    tensors = tensors_in(folder)
    name = next(name for name in tensors if name.endswith("experts.0.up_proj.weight"))
    tensors[name][0] = 2.0**-22 * 1.4
    tensors[name][0, 0] = 1
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", WAYS)
def test_after_an_update_or_a_sleep_the_bits_are_a_fresh_servers(
    tmp_path, monkeypatch, way, device
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    flags = WAYS[way] | {"device": device, "kv_tokens": 4096, "step_tokens": 256}
    flags |= {"ranks_share_gpu": device == "cuda", "gpu_memory_fraction": 1.0}
    folder = with_an_outlier(trained_copy(NAME, tmp_path, seed=1))
    with Stack(**reference_flags(NAME, **flags) | {"model": str(folder)}) as fresh:
        expected = served_answers(fresh.client)

    with (
        Stack(environment=ADMIN, **reference_flags(NAME, **flags)) as stack,
        Admin(stack.address, api_key=KEY) as admin,
    ):
        first = served_answers(stack.client)
        assert first != expected
        with steady_load([lambda: served_answers(stack.client)]):
            admin.update_weights(tensors_in(folder))
        admin.flush_cache()
        assert_same(served_answers(stack.client), expected, exactly=True)
        if "pack_weights" in flags:
            assert "packing would change" in stack.shard.log

        admin.sleep()
        admin.wake()
        assert_same(served_answers(stack.client), expected, exactly=True)
        admin.sleep()
        admin.update_weights(reference_flags(NAME)["model"])
        admin.wake()
        assert_same(served_answers(stack.client), first, exactly=True)

"""`demask verify` passes what is right, and names the stage of a fault."""

import pytest
import torch

from demask_common.errors import StartupError
from demask_shard.verifying.plain import PlainReference
from tests.support.checkpoints import (
    CHECKPOINTS,
    DATA,
    copy_checkpoint,
    edit_weights,
    reference_flags,
)
from tests.support.servers import run_demask
from tests.support.verifying import verified

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUICK = {"gemma": {"max_denoising_steps": 3}}
SDAR_CODE = """
from transformers import Qwen3Config, Qwen3ForCausalLM

class SDARConfig(Qwen3Config):
    model_type = "sdar"

class SDARForCausalLM(Qwen3ForCausalLM):
    config_class = SDARConfig
"""


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", [*CHECKPOINTS, "gemma"])
def test_every_reference_checkpoint_passes(name, dtype):
    result = verified(reference_flags(name, dtype=dtype), defaults=QUICK.get(name))
    assert result.agrees, result.text


@pytest.mark.long
@pytest.mark.parametrize(
    ("reference", "dtype"), [("transformers", "float32"), ("plain", "bfloat16")]
)
def test_smollm2_passes(reference, dtype):
    flags = {"model": SMOLLM, "dtype": dtype}
    result = verified(flags, reference=reference, prompt=("What is 2 + 2?",), max_tokens=4)
    assert result.agrees, result.text


@pytest.mark.slow
def test_gemmas_encoder_passes_against_transformers():
    result = verified(reference_flags("gemma"), defaults=QUICK["gemma"], reference="transformers")
    assert result.agrees, result.text


def swap_gate_and_up(engine):
    values = engine.runner.model.layers[2].mlp.gate_up.values
    values.copy_(values.roll(values.shape[1] // 2, dims=1))


def shift_positions(engine):
    attention = engine.runner.model.attentions[1]
    rotary = attention._tables.rotary
    attention._tables = attention._tables._replace(rotary=rotary[::2].contiguous())


def spoil_one_expert(engine):
    engine.runner.model.layers[1].mlp.down.values[3] *= -1


def put_nan_in_a_norm(engine):
    engine.runner.model.layers[0].mlp_norm[5] = torch.nan


def double_the_final_norm(engine):
    engine.runner.model.final_norm *= 2


@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.long), "bfloat16"])
@pytest.mark.parametrize(
    ("plant", "stage"),
    [
        (swap_gate_and_up, "layer 2"),
        (shift_positions, "layer 1"),
        (spoil_one_expert, "layer 1"),
        (put_nan_in_a_norm, "layer 0"),
        (double_the_final_norm, "logits"),
    ],
)
def test_a_planted_fault_is_named(plant, stage, dtype):
    flags = reference_flags("llada2", dtype=dtype)
    result = verified(flags, plant, defaults={"rule": "fixed", "steps": 2})
    assert (result.agrees, result.differing) == (False, [stage])
    assert f"The first stage that differs is {stage}." in result.text


def test_a_fault_that_only_a_generation_meets_is_found():
    def lose_the_cache(engine):
        model = engine.runner.model
        forward = model.forward

        def forgetful(inputs, cache):
            for kv in cache.kv:
                kv.zero_()
            return forward(inputs, cache)

        model.forward = forgetful

    result = verified(reference_flags("sdar", dtype="bfloat16"), lose_the_cache)
    assert (result.agrees, result.differing) == (False, [])


def test_the_plain_path_holds_one_layer_at_a_time(monkeypatch):
    held = []
    each_layer = PlainReference._each_layer

    def watched(self):
        for number in each_layer(self):
            weights = [each.qkv.weight.values for each in self._model.attentions]
            held.append(sum(each.untyped_storage().nbytes() > 0 for each in weights))
            yield number

    monkeypatch.setattr(PlainReference, "_each_layer", watched)
    assert verified(reference_flags("sdar")).agrees
    assert set(held) == {1}


def test_two_runs_are_compared_through_a_dump(tmp_path):
    dump = str(tmp_path / "run.safetensors")
    assert verified(reference_flags("sdar"), dump=dump).agrees
    same = verified(reference_flags("sdar"), compare=dump)
    assert same.agrees and "3 of 3 answers equal" in same.text

    folder = copy_checkpoint("sdar", tmp_path)
    edit_weights(folder, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].mul_(1.02))
    changed = verified(reference_flags("sdar") | {"model": str(folder)}, compare=dump)
    assert (changed.agrees, changed.differing) == (False, ["layer 1"])

    with pytest.raises(StartupError, match="would overwrite"):
        verified(reference_flags("sdar"), compare=dump, dump=dump)
    for flags, file, complaint in [
        (reference_flags("llada2"), dump, "another shape"),
        (reference_flags("sdar") | {"mask_id": 509}, dump, "other prompts"),
        (reference_flags("sdar"), DATA / "sdar" / "model.safetensors", "was not written by"),
        (reference_flags("sdar"), tmp_path / "missing", "cannot read"),
    ]:
        with pytest.raises(StartupError, match=complaint):
            verified(flags, compare=str(file))


@pytest.mark.slow
def test_a_checkpoints_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    classes = {"AutoConfig": "own.SDARConfig", "AutoModelForCausalLM": "own.SDARForCausalLM"}
    folder = copy_checkpoint("sdar", tmp_path, auto_map=classes)
    (folder / "own.py").write_text(SDAR_CODE)
    flags = reference_flags("sdar") | {"model": str(folder)}
    with pytest.raises(StartupError, match="pass --trust-remote-code"):
        verified(flags, reference="transformers")
    assert not (tmp_path / "code").exists()
    result = verified(flags | {"trust_remote_code": True}, reference="transformers")
    assert result.agrees, result.text


@pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)],
)
def test_the_command_verifies_two_ranks_and_fails_on_a_mismatch(tmp_path, device):
    dump = tmp_path / "run.safetensors"
    flags = {"device": device, "dtype": "bfloat16", "kv_tokens": 4096, "step_tokens": 256}
    flags |= {"rule": "fixed", "steps": 4, "gpu_memory_fraction": 1.0}
    split = {"tp": 2, "ranks_share_gpu": device == "cuda"}
    passed = run_demask("verify", dump=dump, **reference_flags("llada2_merged"), **flags, **split)
    assert passed.returncode == 0, passed.stdout + passed.stderr

    folder = copy_checkpoint("llada2_merged", tmp_path)
    edit_weights(folder, lambda tensors: tensors["model.layers.1.attention.dense.weight"].neg_())
    flags |= reference_flags("llada2_merged") | {"model": str(folder)}
    failed = run_demask("verify", compare=dump, **flags)
    assert failed.returncode == 1
    assert b"The first stage that differs is layer 1." in failed.stdout

"""`demask generate` and `demask bench`."""

import contextlib
import json
import os
import pty
import subprocess

import pytest

from tests.support.servers import DEMASK, run_demask


def test_generate_writes_plain_text_to_a_pipe(demo):
    result = run_demask("generate", "Sort 5, 3, 9, 1", address=demo.address)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"1, 3, 5, 9\n", b"")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_generate_reads_standard_input_as_people_save_it(demo, encoding):
    result = run_demask(
        "generate", "-", address=demo.address, stdin="Sort 5, 3, 9, 1\r\n".encode(encoding)
    )
    assert result.stdout == b"1, 3, 5, 9\n"


def test_generate_shows_masks_in_a_terminal(demo):
    controller, terminal = pty.openpty()
    command = [*DEMASK, "generate", "--address", demo.address, "What is 17 + 8 - 5 + 19?"]
    shown = b""
    with subprocess.Popen(command, stdout=terminal, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
            while piece := os.read(controller, 4096):
                shown += piece
    os.close(controller)
    assert all(part in shown.decode() for part in ("░", "The answer is 39.", "per step"))


def test_generate_reports_a_refusal_in_one_line(demo):
    result = run_demask("generate", "x", address=demo.address, max_tokens=0)
    assert result.returncode == 1
    assert result.stderr.startswith(b"Error: INVALID_ARGUMENT: max_tokens must be")
    assert result.stderr.count(b"\n") == 1


def test_bench_reports_as_json_and_as_a_table(reference):
    flags = {
        "address": reference.address,
        "requests": 3,
        "prompt_tokens": 32,
        "max_tokens": 64,
        "runs": 2,
    }
    result = json.loads(run_demask("bench", "--json", rule="fixed", steps=8, **flags).stdout)
    assert result["tokens_per_step"] == 4
    assert len(result["tokens_per_second_by_run"]) == 2
    assert (
        0
        < result["first_block_ms"]["p50"]
        < result["latency_ms"]["p50"]
        <= result["latency_ms"]["p99"]
    )
    assert 4 <= result["experts_touched"] <= 16
    table = run_demask("bench", **flags | {"runs": 1}).stdout.decode()
    assert "3 requests of 32 + 64 tokens, 1 run\n" in table
    assert all(
        row in table
        for row in ("tokens/s", "first block", "latency", "ms per step", "tokens per step")
    )


def test_variables_are_read_whole_and_a_misspelt_one_is_pointed_out(demo):
    variables = {"DEMASK_ADDRESS": demo.address, "DEMASK_STOP": "Step 2", "DEMASK_TEMPRATURE": "1"}
    result = run_demask("generate", "What is 17 + 8 - 5 + 19?", environment=variables)
    assert result.stdout == b"Step 1: 17 + 8 = 25\n\n"
    assert b"did you mean DEMASK_TEMPERATURE" in result.stderr

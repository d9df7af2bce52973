"""A batch whose server or process goes away, and `--resume`."""

import json
import signal
from contextlib import contextmanager

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demask_launcher.batch.lines import split_lines
from demask_launcher.batch.records import to_json
from demask_launcher.batch.resuming import EarlierOutput
from tests.support.batches import SORT, SORTED, jsonl, records_of, started
from tests.support.servers import Server, free_port, is_serving, run_demask, wait_until

LINES = [{"id": number, "prompt": SORT} for number in range(12)]


def resume(server, folder, **flags):
    files = {"input": folder / "in", "output": folder / "out"}
    return run_demask("generate", resume=True, address=server.address, **files, **flags)


@contextmanager
def ready_router(**flags):
    with Server("router", **flags) as router:
        wait_until(lambda: is_serving(router.address))
        yield router


def assert_complete(folder):
    records = records_of((folder / "out").read_bytes())
    assert [(each["id"], each.get("text")) for each in records] == [(n, SORTED) for n in range(12)]


@pytest.mark.parametrize("drain_timeout", [0, 60])
def test_a_routers_drain_writes_no_error_and_resume_finishes_the_file(
    demo, tmp_path, drain_timeout
):
    flags = ["--concurrency=2", "--server-wait=0", f"--output={tmp_path / 'out'}"]
    with ready_router(shard=demo.shard.address, drain_timeout=drain_timeout) as router:
        with started(router, tmp_path, jsonl(*LINES), *flags) as process:
            with demo.shard.engine_frozen():
                wait_until(lambda: demo.shard.load().work > 0)
                router.process.terminate()
                wait_until(lambda: "draining" in router.log)
            errors = process.communicate(timeout=60)[1]
        assert process.returncode == 1
        assert errors.endswith(b"run the same command again with --resume\n")
    earlier = records_of((tmp_path / "out").read_bytes())
    assert len(earlier) < len(LINES)
    assert all(record["text"] == SORTED for record in earlier)

    assert resume(demo, tmp_path).returncode == 0
    assert_complete(tmp_path)
    # A line that was sent again would have another seed.
    assert all(record in records_of((tmp_path / "out").read_bytes()) for record in earlier)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_batch_goes_on_when_another_router_takes_the_address(demo, tmp_path, stop):
    flags = {"shard": demo.shard.address, "port": free_port(), "drain_timeout": 0}
    arguments = ["--concurrency=2", "--server-wait=120", f"--output={tmp_path / 'out'}"]
    with (
        ready_router(**flags) as router,
        started(router, tmp_path, jsonl(*LINES), *arguments) as process,
    ):
        with demo.shard.engine_frozen():
            wait_until(lambda: demo.shard.load().work > 0)
            router.process.send_signal(stop)
            router.process.wait(60)
        with Server("router", **flags):
            assert process.communicate(timeout=120) == (b"", b"")
    assert process.returncode == 0
    assert_complete(tmp_path)


def test_resume_keeps_answers_and_sends_the_rest(demo, tmp_path):
    lines = [LINES[0], {"id": 1, "promt": SORT}, {"id": 2, "prompt": 2}, *LINES[3:]]
    (tmp_path / "in").write_bytes(jsonl(*lines))
    assert resume(demo, tmp_path).returncode == 1  # The output need not exist yet.
    first = records_of((tmp_path / "out").read_bytes())

    timed_out = {"line": 4, "id": 3, "error": {"code": "DEADLINE_EXCEEDED", "message": "late"}}
    cut = json.dumps(first[6]).encode()[:30]
    (tmp_path / "out").write_bytes(jsonl(first[5], *first[:3], timed_out) + cut)
    lines[1] = LINES[1]
    (tmp_path / "in").write_bytes(jsonl(*lines))
    result = resume(demo, tmp_path)

    second = records_of((tmp_path / "out").read_bytes())
    assert (result.returncode, result.stderr.splitlines()[-1]) == (
        1,
        b"Error: 1 of 12 lines failed",
    )
    assert [record["line"] for record in second] == list(range(1, 13))
    assert [n for n in range(12) if second[n] == first[n]] == [0, 2, 5]
    assert all(record["text"] == SORTED for record in second if record["id"] != 2)


def test_resume_with_a_mended_flag_answers_the_lines_that_it_spoiled(demo, tmp_path):
    (tmp_path / "in").write_bytes(jsonl(*LINES))
    assert b"12 of 12 lines failed" in resume(demo, tmp_path, max_tokens=2040).stderr
    assert resume(demo, tmp_path).returncode == 0
    assert_complete(tmp_path)


def test_a_second_run_cannot_resume_an_output_that_is_being_written(demo, tmp_path):
    with started(
        demo, tmp_path, jsonl(*LINES), "--resume", f"--output={tmp_path / 'out'}"
    ) as first:
        with demo.shard.engine_frozen():
            wait_until(lambda: demo.shard.load().work > 0)
            second = resume(demo, tmp_path)
        assert first.wait(60) == 0
    assert second.returncode == 1
    assert b"another run is writing it" in second.stderr
    assert_complete(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


ANSWER = {"line": 1, "id": 0, "text": "a", "finish_reason": "stop"}


def test_resume_says_how_to_go_on_without_the_earlier_model(demo, tmp_path):
    (tmp_path / "in").write_bytes(jsonl(*LINES[:2]))
    (tmp_path / "out").write_bytes(jsonl(ANSWER | {"model": "renamed"}))
    assert b"name it with --model" in resume(demo, tmp_path).stderr
    result = resume(demo, tmp_path, model="demask-demo")
    assert result.returncode == 0
    assert b"earlier answers are by 'renamed'" in result.stderr


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [
        (b"my notes\n", "its line 1 is not a batch's record"),
        (jsonl(ANSWER | {"line": 13}), "the input has no request on line 13"),
        (jsonl(ANSWER | {"id": "other"}), "its answer to line 1 is to another request"),
        (jsonl(ANSWER | {"checksum": "0"}), "its answer to line 1 is to another request"),
        (jsonl(ANSWER, ANSWER | {"text": "b"}), "two answers to line 1"),
    ],
)
def test_resume_refuses_a_file_of_another_run_and_leaves_it_alone(tmp_path, earlier, cause):
    (tmp_path / "out").write_bytes(earlier)
    with pytest.raises(click.ClickException, match=cause):
        EarlierOutput(str(tmp_path / "out"), split_lines(jsonl(*LINES)), json_lines=True)
    assert (tmp_path / "out").read_bytes() == earlier


@given(order=st.permutations(range(12)), data=st.data())
def test_an_output_cut_at_any_byte_keeps_every_whole_record(tmp_path_factory, order, data):
    output = tmp_path_factory.mktemp("cut") / "out"
    texts = [to_json(ANSWER | {"line": n + 1, "id": n, "text": "é😀"}).encode() for n in order]
    whole = b"\n".join(texts) + b"\n"
    kept = whole[: data.draw(st.integers(0, len(whole)))]
    output.write_bytes(kept)

    earlier = EarlierOutput(str(output), split_lines(jsonl(*LINES)), json_lines=True)
    with earlier.extending():
        pass
    done = sorted(n + 1 for n, text in zip(order, texts, strict=True) if text in kept)
    assert [record["line"] for record in records_of(output.read_bytes())] == done
    assert sorted(done + [line.number for line in earlier.lines_left]) == list(range(1, 13))


def test_a_model_that_is_not_served_fails_its_line_or_else_the_whole_run(demo, tmp_path):
    served = demo.client.model_info().name
    (tmp_path / "in").write_bytes(jsonl(LINES[0], LINES[1] | {"model": "absent"}))
    result = resume(demo, tmp_path, model="absent")
    assert (result.returncode, (tmp_path / "out").exists()) == (1, False)
    assert b"NOT_FOUND" in result.stderr

    assert resume(demo, tmp_path, model=served).returncode == 1
    good, bad = records_of((tmp_path / "out").read_bytes())
    assert (good["model"], good["dtype"]) == (served, "float32")
    assert (bad["error"]["reason"], bad["error"]["field"]) == ("MODEL_NOT_FOUND", "model")

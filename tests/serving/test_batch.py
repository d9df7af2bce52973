"""`demask generate --input`."""

import asyncio
import contextlib
import json
import os
import pty
import signal
import subprocess

import grpc
import pytest

from demask import DemaskError, Reason, Reply
from demask.v1 import inference_pb2 as pb
from demask_launcher.batch.answering import LOOKAHEAD, Answerer
from demask_launcher.batch.lines import Line, is_json_lines, split_lines
from demask_launcher.batch.parsing import Defaults, request_of
from demask_launcher.batch.server import Server as BatchServer
from demask_launcher.models import ServedModel
from tests.support.batches import SORT, SORTED, jsonl, records_of, started
from tests.support.servers import DEMASK, Server, free_port, run_demask, user, wait_until

SLOW = {"prompt": SORT, "max_tokens": 1900, "ignore_eos": True, "rule": "fixed", "block_length": 1}


def batch(server, data, *arguments, **flags):
    result = run_demask(
        "generate", *arguments, input="-", stdin=data, address=server.address, **flags
    )
    return result, records_of(result.stdout)


def test_each_form_of_prompt_is_answered_in_order_with_its_id_and_options(demo):
    lines = [
        {"id": "long", "prompt": SORT, "max_tokens": 96, "ignore_eos": True},
        {"id": ["é\u2028\ud800"], "messages": user(SORT), "max_tokens": None, "logprobs": True},
        {"token_ids": demo.client.tokenize(user(SORT)), "prompt": None, "seed": 7.0},
    ]
    result, (long, whole, cut) = batch(demo, jsonl(*lines), max_tokens=2)
    assert (result.returncode, result.stderr) == (0, b"")
    assert (long["line"], long["id"], long["usage"]["completion_tokens"]) == (1, "long", 96)
    assert (whole["line"], whole["id"], whole["text"], whole["finish_reason"]) == (
        2,
        lines[1]["id"],
        SORTED,
        "stop",
    )
    assert len(whole["logprobs"]) == len(whole["token_ids"])
    assert (cut["line"], cut["token_ids"], cut["seed"], "id" in cut) == (
        3,
        whole["token_ids"][:2],
        7,
        False,
    )


def test_plain_text_is_a_prompt_per_line(demo, tmp_path):
    (tmp_path / "in.txt").write_text(f"{SORT}\r\n\r\nSort 42, 7, 93, 15", encoding="utf-16")
    result = run_demask(
        "generate", input=tmp_path / "in.txt", output=tmp_path / "out", address=demo.address
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
    answers = [
        (record["line"], record["text"]) for record in records_of((tmp_path / "out").read_bytes())
    ]
    assert answers == [(1, SORTED), (3, "7, 15, 42, 93")]


def test_raw_and_system_shape_the_prompt():
    system, own = (
        {"role": "system", "content": "Be brief"},
        [{"role": "system", "content": "No"}, *user("a")],
    )
    defaults = Defaults("Be brief", False, {})
    assert request_of({"prompt": "a"}, Defaults(None, True, {}))[0] == "a"
    assert request_of({"prompt": "a"}, defaults)[0] == [system, *user("a")]
    assert request_of({"messages": user("a")}, defaults)[0] == [system, *user("a")]
    assert request_of({"messages": own}, defaults)[0] == own


def test_a_bad_line_is_reported_and_costs_no_other(demo):
    bad = [
        (b'"prompt": "no brace"}', "not JSON at column 9"),
        (b'{"prompt": "caf\xe9"}', "not text"),
        (b"[1, 2]", "one JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"prompt": "a", "prompt": "b"}', "more than once"),
        (b'{"prompt": "a", "id": NaN}', "NaN"),
        ({"prompt": "a", "max_token": 5}, "'max_token'; did you mean 'max_tokens'"),
        ({}, "exactly one of"),
        ({"prompt": "a", "token_ids": [1]}, "exactly one of"),
        ({"prompt": [1]}, "prompt must be a string"),
        ({"messages": "a"}, "messages must be a list"),
        ({"messages": [{"role": "user", "text": "a"}]}, "text"),
        ({"token_ids": "1 2"}, "token_ids must be a list"),
        ({"prompt": "a", "timeout": "soon"}, "timeout must be"),
        ({"prompt": "a", "temperature": "hot"}, "temperature"),
        ({"prompt": "\ud800"}, "content"),
        ({"prompt": "a", "\ud800": 1}, "unknown key"),
        ({"messages": [{"role": "user", "\ud800": "a"}]}, "is not a field"),
        ({"prompt": "a" * 5_000_000}, "larger than max"),
        ({"prompt": "a", "max_tokens": 0, "id": "kept"}, "max_tokens must be"),
    ]
    result, (*errors, good) = batch(demo, jsonl(*(line for line, _ in bad), {"prompt": SORT}))
    *reported, summary = result.stderr.decode().splitlines()
    for number, ((_, cause), record, message) in enumerate(
        zip(bad, errors, reported, strict=True), 1
    ):
        assert record["line"] == number and cause in record["error"]["message"]
        assert message.startswith(f"line {number}: ") and cause in message
    assert (result.returncode, errors[-1]["id"], good["text"]) == (1, "kept", SORTED)
    assert summary == f"Error: {len(bad)} of {len(bad) + 1} lines failed"


def test_no_depth_of_nesting_ends_the_batch(demo):
    depths = [*range(940, 1000), *range(1480, 1500)]  # around the limits of Python's versions
    lines = [b'{"id": %s}' % (b"[" * depth + b"]" * depth) for depth in depths]
    result = run_demask("generate", input="-", stdin=jsonl(*lines), address=demo.address)
    assert result.stdout.count(b'"error"') == len(lines)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_files_read_alike_however_they_were_saved(encoding, ending):
    data = ending.join(["a\u2028b\x85c", "", " \t", "\u0a0a 😀", ""]).encode(encoding)
    assert split_lines(data) == [(1, "a\u2028b\x85c"), (4, "\u0a0a 😀")]


def test_damaged_utf16_spoils_only_its_own_lines():
    data = "a\n\ud800\nb\ncut".encode("utf-16", "surrogatepass")[:-1]
    assert [line.is_text for line in split_lines(data)] == [True, False, True, False]


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.JSONL", b"broken", True),
        ("-", b"{broken", True),
        ("a.txt", b'broken\n {"prompt": "a"}', True),
        ("-", b'[{"prompt": "a"}]', True),
        ("-", b'[\n  {\n    "prompt": "a"\n  }\n]', True),
        ("a.txt", b'Explain {"a": 1}\n{name} is here', False),
    ],
)
def test_the_format_is_chosen_for_the_whole_file(name, data, expected):
    assert is_json_lines(name, split_lines(data)) == expected


def test_an_empty_input_is_pointed_out(demo):
    result, records = batch(demo, b"\n")
    assert (result.returncode, records, result.stderr) == (
        0,
        [],
        b"Warning: --input - holds no requests\n",
    )


def test_the_format_can_be_given(demo):
    assert "text" in batch(demo, b'{"a": 1}\n', input_format="text", max_tokens=1)[1][0]
    assert "error" in batch(demo, SORT.encode(), input_format="jsonl")[1][0]


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], b"either PROMPT or --input"),
        (["a", "--input=-"], b"either PROMPT or --input"),
        (["a", "--output=-"], b"--output needs --input"),
        (["a", "--concurrency=2"], b"--concurrency needs --input"),
        (["a", "--input-format=auto"], b"--input-format needs --input"),
    ],
)
def test_flags_that_do_not_fit_are_refused(demo, arguments, complaint):
    result = run_demask("generate", *arguments, address=demo.address, stdin=b"")
    assert result.returncode == 2 and complaint in result.stderr


def test_the_input_is_never_overwritten(demo, tmp_path):
    source, link = tmp_path / "in", tmp_path / "link"
    source.write_text(SORT)
    link.hardlink_to(source)
    line = [*DEMASK, "generate", "--address", demo.address]
    with source.open("a+") as file:
        assert subprocess.run([*line, "--input", source, "--output", link]).returncode == 2
        assert (
            subprocess.run([*line, "--input", "-", "--output", source], stdin=file).returncode == 2
        )
        assert subprocess.run([*line, "--input", source], stdout=file).returncode == 2
    assert source.read_text() == SORT


def test_files_that_cannot_be_used_are_named_in_one_line(demo, tmp_path):
    for flags in ({"input": tmp_path / "none"}, {"output": tmp_path}, {"output": "/dev/full"}):
        result = run_demask(
            "generate", address=demo.address, stdin=SORT.encode(), **{"input": "-"} | flags
        )
        assert result.returncode == 1
        assert result.stderr.startswith(b"Error: cannot") and result.stderr.count(b"\n") == 1


def test_no_server_or_a_wrong_key_fails_once_and_spares_the_output(demo, tmp_path):
    (output := tmp_path / "out").write_text("earlier")
    with Server("router", shard=(demo.shard.address,), api_key="right") as router:
        for address, code in (
            (f"127.0.0.1:{free_port()}", b"UNAVAILABLE"),
            (router.address, b"UNAUTHENTICATED"),
        ):
            result = run_demask(
                "generate",
                input="-",
                stdin=b"a\n" * 99,
                output=output,
                address=address,
                api_key="no",
            )
            assert (result.returncode, result.stderr.count(b"\n"), output.read_text()) == (
                1,
                1,
                "earlier",
            )
            assert code in result.stderr


def test_a_full_server_is_waited_for(demo):
    with Server("router", shard=(demo.shard.address,), max_requests=1) as router:
        result, records = batch(router, f"{SORT}\n".encode() * 6)
    assert (result.returncode, [record["text"] for record in records]) == (0, [SORTED] * 6)


def test_losing_the_server_stops_the_batch_with_one_message(demo, tmp_path):
    data = jsonl({"prompt": SORT}, *[SLOW] * 50)
    with (
        Server("router", shard=(demo.shard.address,)) as router,
        started(router, tmp_path, data, "--concurrency=2", "--server-wait=1") as process,
    ):
        assert json.loads(process.stdout.readline())["text"] == SORTED
        router.process.kill()
        rest, errors = process.communicate(timeout=60)
    assert (process.returncode, rest, errors.count(b"\n")) == (1, b"", 1)
    assert errors.startswith(b"Error: stopped with 1 of 51 lines written: UNAVAILABLE")


def test_ctrl_c_keeps_what_is_done_even_behind_an_unfinished_line(demo, tmp_path):
    data = jsonl({"prompt": SORT}, SLOW, b"broken", SLOW)
    with started(demo, tmp_path, data) as process:
        assert json.loads(process.stdout.readline())["text"] == SORTED
        wait_until(lambda: demo.shard.load().running == 2)
        process.send_signal(signal.SIGINT)
        rest, errors = process.communicate(timeout=60)
    assert (process.returncode, [record["line"] for record in records_of(rest)]) == (130, [3])
    assert errors.endswith(b"Interrupted with 2 of 4 lines written\n")
    demo.shard.wait_idle()


def test_a_terminal_shows_progress(demo, tmp_path):
    controller, terminal = pty.openpty()
    shown, data = b"", jsonl({"prompt": SORT}, {})
    with started(
        demo, tmp_path, data, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux reports that the other end has closed
            while piece := os.read(controller, 4096):
                shown += piece
        assert len(records_of(process.stdout.read())) == 2
    os.close(controller)
    assert b"2/2" in shown and b"line 2: " in shown


class ScriptedClient:
    """Answers at once, except the prompts "slow", "full" and "lost"."""

    def __init__(self):
        self.calls = self.in_flight = self.most_in_flight = self.calls_while_slow = 0

    async def generate(self, prompt, **options):
        self.calls += 1
        if prompt == "full":
            raise DemaskError(grpc.StatusCode.RESOURCE_EXHAUSTED, "retry later")
        if prompt == "lost":
            raise DemaskError(grpc.StatusCode.UNAVAILABLE, "its shard died", Reason.NO_READY_SHARD)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        for _ in range(1000 if prompt == "slow" else 1):
            await asyncio.sleep(0)
        self.in_flight -= 1
        if prompt == "slow":
            self.calls_while_slow = self.calls
        return Reply.from_message(
            pb.GenerateResponse(text=prompt, ending={"finish_reason": pb.FINISH_REASON_STOP})
        )

    async def tokenize(self, prompt, **options):
        return [1]

    async def shards(self, timeout):
        return [pb.ShardInfo(ready=True, model="scripted")]

    def answer(self, prompts, timeout=None):
        model = ServedModel("scripted", pb.ModelInfo(), router_chooses=True)
        server = BatchServer(lambda: self, model, wait_seconds=0)
        defaults = Defaults(None, True, {"timeout": timeout})
        answerer = Answerer(server, defaults, json_lines=False, concurrency=3)
        records = []
        asyncio.run(
            answerer.answer_all([Line(*each) for each in enumerate(prompts, 1)], records.append)
        )
        return records


def test_a_slow_line_bounds_the_requests_in_flight_and_the_results_held():
    client, prompts = ScriptedClient(), ["slow", *map(str, range(200))]
    assert [record["text"] for record in client.answer(prompts)] == prompts
    assert (client.most_in_flight, client.calls_while_slow) == (3, 3 * LOOKAHEAD)


def test_retries_back_off_and_end_with_the_timeout():
    client = ScriptedClient()
    assert client.answer(["full"], timeout=1)[0]["error"]["code"] == "RESOURCE_EXHAUSTED"
    assert 2 <= client.calls <= 6


def test_a_request_that_alone_is_unavailable_costs_no_other():
    lost, good = ScriptedClient().answer(["lost", "a"])
    assert (lost["error"]["code"], good["text"]) == ("UNAVAILABLE", "a")


def test_mixed_line_endings_never_merge_prompts():
    assert [line.text for line in split_lines(b"a\rb\r\nc\r\r\nd\n")] == ["a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("in.txt", SORT, {"steps": 4}, b"steps does not apply"),
        ("in.txt", SORT, {"max_tokens": 5000}, b"--max-tokens 5000 leaves no room"),
        ("in.csv", f'id,prompt\n1,"{SORT}"', {}, b"it is a table"),
        ("in.json", json.dumps([{"prompt": SORT}] * 2, indent=2), {}, b"one JSON array"),
    ],
)
def test_a_mistake_that_would_spoil_every_line_leaves_the_output_as_it_was(
    demo, tmp_path, name, content, flags, message
):
    (tmp_path / name).write_text(content)
    (tmp_path / "out").write_text("precious")
    result = run_demask(
        "generate", input=tmp_path / name, output=tmp_path / "out", address=demo.address, **flags
    )
    assert (result.returncode, (tmp_path / "out").read_text()) == (1, "precious")
    assert message in result.stderr

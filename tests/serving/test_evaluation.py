"""`demask eval`, `demask compare` and `demask bench --input`."""

import json
import math
import random

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from demask_launcher.cli import main
from demask_launcher.evaluation.grading import Expectation, wilson_interval
from demask_launcher.evaluation.running import Tally
from demask_launcher.evaluation.summary import chart
from demask_launcher.load import arrival_times
from tests.support.agent_model import ABOUT_MIA, MIA, SAVE
from tests.support.batches import SORT, SORTED, jsonl, records_of
from tests.support.servers import run_demask

CASES = jsonl(
    {"id": "sort", "prompt": SORT, "expected": SORTED},
    {"id": "sum", "prompt": "What is 17 + 8?", "expected": 25, "match": "number"},
    {"id": "cut", "prompt": SORT, "expected": "1, 3"},
    {"id": "first", "prompt": SORT, "expected": "^1,", "match": "regex"},
)


def invoke(*arguments):
    """In this process, which saves a second each time."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def send(demo, tmp_path_factory):
    def run(command, lines, *flags):
        path = tmp_path_factory.mktemp("input") / "lines"
        path.write_bytes(lines)
        return invoke(command, "--input", path, "--address", demo.address, *flags)

    return run


@pytest.fixture(scope="module")
def swept(demo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    flags = {"sweep": ("max-tokens=64,4", "threshold=0.9"), "output": folder}
    result = run_demask("eval", input="-", stdin=CASES, address=demo.address, **flags)
    assert result.returncode == 0, result.stderr
    return result.stdout.decode(), [folder / f"max_tokens={n},threshold=0.9.jsonl" for n in (64, 4)]


def test_a_sweep_prints_each_run_and_writes_it_as_batch_output(swept):
    printed, files = swept
    _, whole, cut, *drawing = printed.splitlines()
    assert "max_tokens=64 threshold=0.9  3/4 (75.0%)   30.1% to 95.4%" in whole
    assert "2/4 (50.0%)" in cut
    assert drawing[-1].endswith("tokens/s")
    records = records_of(files[0].read_bytes())
    assert [record["correct"] for record in records] == [True, True, False, True]
    assert (records[0]["id"], records[0]["text"], records[0]["expected"]) == (
        "sort",
        SORTED,
        SORTED,
    )
    tokens = sum(record["usage"]["completion_tokens"] for record in records)
    assert f" {tokens / sum(record['steps'] for record in records):.2f} " in whole


def test_compare_lists_what_turned_and_where_it_first_differs(swept, tmp_path):
    _, (whole, cut) = swept
    reordered = tmp_path / "reordered.jsonl"
    reordered.write_text("\r\n".join(reversed(cut.read_text().splitlines())), encoding="utf-16")
    report = invoke("compare", whole, reordered).stdout
    lost, gained = report.split("Wrong to right: 1\n")
    assert lost.startswith("A: 3/4 (75.0%)\nB: 2/4 (50.0%)\n\nRight to wrong: 2\n")
    assert (
        'id "sort": first differs at token 4, character 4\n    A: "1, 3, 5, 9"\n    B: "1, 3"'
        in lost
    )
    assert gained.startswith('  line 3, id "cut"')
    assert gained.endswith("Changed, with the same verdict: 1\n")


def test_compare_takes_plain_batch_outputs_and_keeps_their_text_off_the_terminal(tmp_path):
    for name, text in (("a", "same"), ("b", "s\x1b[2J")):
        (tmp_path / name).write_bytes(
            jsonl({"line": 1, "text": text}, {"line": 2, "text": "x", "tool_calls": None})
        )
    report = invoke("compare", tmp_path / "a", tmp_path / "b").stdout
    assert report.startswith(
        "Answers that differ: 1/2 (50.0%)\n  line 1: first differs at character 1"
    )
    assert "s\\u001b[2J" in report

    (tmp_path / "b").write_bytes(CASES)
    assert "line 1 of" in invoke("compare", tmp_path / "a", tmp_path / "b").stderr


def test_a_request_that_fails_counts_as_wrong_and_fails_the_command(send):
    lines = CASES + jsonl({"token_ids": [10**6], "expected": "x"})
    result = send("eval", lines, "--json")
    figures = json.loads(result.stdout)
    assert (result.exit_code, figures["right"], figures["failed"], figures["total"]) == (1, 3, 1, 5)
    assert "line 5: INVALID_ARGUMENT" in result.stderr


def test_a_call_of_a_tool_is_graded(send):
    lines = jsonl({"prompt": ABOUT_MIA, "tools": [SAVE], "expected": f"save({json.dumps(MIA)})"})
    assert json.loads(send("eval", lines, "--json").stdout)["right"] == 1


def test_later_runs_do_not_find_the_prompts_cached(send, tmp_path):
    lines = jsonl({"prompt": "Sort " + ", ".join(map(str, range(30))), "expected": "x"})
    flags = ["--sweep", "threshold=0.5,0.6", "--max-tokens", 1, "--output", tmp_path]
    send("eval", lines, *flags)
    usages = [records_of(path.read_bytes())[0]["usage"] for path in tmp_path.iterdir()]
    assert [(each["prompt_tokens"] > 64, each["cached_tokens"]) for each in usages] == [
        (True, 0)
    ] * 2


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        ({"prompt": "a"}, [], "line 5: it has no key 'expected'"),
        ({"prompt": "a", "expected": None}, [], "line 5: expected must be"),
        ({"prompt": "a", "expected": "(", "match": "regex"}, [], "no regular expression"),
        ({"prompt": "a", "expected": "none", "match": "number"}, [], "holds no number"),
        ({"prompt": "a", "expected": "", "match": "contains"}, [], "every answer meets"),
        ({"prompt": "a", "expected": "b", "treshold": 1}, [], "did you mean 'threshold'"),
        ({"prompt": "a", "expected": "b", "steps": 1}, ["--sweep=steps=2"], "would override"),
        (b"", ["--sweep=threshold=0.5,7"], "--sweep threshold: must be from 0 to 1"),
        ({"prompt": "a", "expected": "1/20", "match": "number"}, [], "as a decimal"),
        ({"prompt": "a", "expected": "b", "temperature": -1}, [], "line 5: temperature must"),
        ({"prompt": "a", "expected": "b", "steps": "two"}, [], "line 5: steps"),
        ({"prompt": "a", "expected": "b", "threshold": 0}, ["--sweep=rule=fixed"], "line 5: thr"),
        (b"", ["--sweep=max_tokens=8,0"], "max_tokens must be at least 1"),
        (b"", ["--timeout=nan"], "timeout must be"),
        (b"", ["--sweep=threshold"], "NAME=VALUE"),
        (b"", ["--sweep=address=a"], "cannot vary 'address'"),
        (b"", ["--sweep=steps=1", "--steps=2"], "--steps cannot go with --sweep steps"),
        (b"", ["--sweep=rule=threshold,fixed", "--threshold=0.5"], "threshold does not apply"),
    ],
)
def test_what_is_wrong_is_said_before_any_run(send, tmp_path, line, flags, message):
    result = send("eval", CASES + jsonl(line), "--output", tmp_path / "runs", *flags)
    assert result.exit_code
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("match", "expected", "right", "wrong"),
    [
        ("exact", "Paris", " Paris\n", "paris"),
        ("exact", 25.0, "25", "25."),
        ("contains", ["Rome", "Paris"], "It is Paris.", "It is Oslo."),
        ("number", 1234, "Step 1 gives $1,234.00.", "1,234 and then 5"),
        ("number", "#### -5", "So x = \u22125.", "17-5"),
        ("number", 1e-7, "0.0000001", "no number"),
        ("number", 0.5, "It is .5", "Wait...5"),
        ("number", 9, "1,3,5,9", "1,359"),
        ("regex", r"(?i)\byes\b", "Yes.", "eyes"),
    ],
)
def test_each_way_of_matching(match, expected, right, wrong):
    expectation = Expectation(expected, match)
    assert (expectation.is_met_by(right), expectation.is_met_by(wrong)) == (True, False)


@given(total=st.integers(1, 10**6), data=st.data())
def test_the_interval_ends_where_the_score_test_begins_to_reject(total, data):
    right = data.draw(st.integers(0, total))
    low, high = wilson_interval(right, total)
    assert 0 <= low < high <= 1
    for end in (low, high):
        deviation = math.sqrt(end * (1 - end) / total)
        assert abs(right / total - end) == pytest.approx(1.959964 * deviation, abs=1e-7)


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 5000)), min_size=2, max_size=30))
def test_the_chart_shows_every_run(runs):
    drawing = chart([Tally(20, right, tokens=tokens, seconds=1) for right, tokens in runs])
    plotted = " ".join(line.partition("|")[2] for line in drawing.splitlines()).replace(",", " ")
    assert sorted(map(int, plotted.split())) == list(range(1, len(runs) + 1))


def test_bench_sends_a_files_prompts_and_lets_their_answers_end(demo, send):
    flags = ["--json", "--runs", 1, "--rate", 1000]
    figures = json.loads(send("bench", CASES, *flags).stdout)
    assert (figures["requests"], figures["rate"], figures["prompt_tokens"]) == (4, 1000, None)
    figures = json.loads(send("bench", SORT.encode(), *flags, "--requests", 3).stdout)
    reply = demo.client.generate([{"role": "user", "content": SORT}], max_tokens=256)
    assert figures["tokens_per_step"] == len(reply.token_ids) / reply.stats.steps
    assert "cannot go with" in send("bench", SORT.encode(), *flags, "--prompt-tokens", 9).stderr


def test_arrivals_have_the_rate_that_was_asked_for():
    times = arrival_times(10_000, 50, random.Random(0))
    assert times == sorted(times)
    assert (times[0], times[-1]) == (0, pytest.approx(200, rel=0.05))
    assert arrival_times(3, None, random.Random(0)) == [0, 0, 0]

"""The files that a release read and wrote still open today."""

import json

import pytest

from demask import Client, DemaskError
from tests.compat.versions import TODAY
from tests.support.certificates import issue
from tests.support.servers import user

REQUESTS = [
    {"id": "a", "prompt": "Sort 5, 3, 9, 1"},
    {"id": {"any": ["value"]}, "messages": user("What is 17 + 8 - 5?"), "threshold": 0.7},
    {"prompt": "Sort 42, 7, 93, 15", "logprobs": True, "stop": ["42"]},
    {"token_ids": [10, 11, 12], "max_tokens": 8, "temperature": None},
]
JSON_LINES = "".join(json.dumps(request) + "\n" for request in REQUESTS)

BATCH_INPUTS = {
    "requests.jsonl": JSON_LINES.encode(),
    "with-a-bad-line.jsonl": (JSON_LINES + '\n{"id": "bad", "top_p": 0.5}\n').encode("utf-8-sig"),
    "prompts.txt": "Sort 5, 3, 9, 1\r\n\r\nWhat is 17 + 8 - 5?\r\n".encode("utf-16"),
}

KEY_FILE = "# callers\nfirst-key\r\n\n  second-key  \n"


def run_batch(version, router, source, output, *flags):
    files = [f"--input={source}", f"--output={output}"]
    return version.run_demask("generate", f"--address={router.address}", "--seed=7", *files, *flags)


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def assert_keeps(new, old):
    """A record may gain keys, and an error's message may be reworded."""
    for key, value in old.items():
        if isinstance(value, dict):
            assert_keeps(new[key], value)
        elif key == "logprobs":
            assert new[key] == pytest.approx(value, abs=1e-3)
        elif key == "message":
            assert new[key]
        else:
            assert new[key] == value, key


@pytest.mark.parametrize("name", BATCH_INPUTS)
def test_a_batch_input_gives_the_records_that_it_gave(release, routers, tmp_path, name):
    source = tmp_path / name
    source.write_bytes(BATCH_INPUTS[name])
    old_output, new_output = tmp_path / "old.jsonl", tmp_path / "new.jsonl"
    old_run = run_batch(release, routers["old", "old"], source, old_output)
    new_run = run_batch(TODAY, routers["new", "new"], source, new_output)
    assert new_run.returncode == old_run.returncode, new_run.stderr

    old_records = read_records(old_output)
    assert old_records[0]["text"] == "1, 3, 5, 9"
    for new, old in zip(read_records(new_output), old_records, strict=True):
        assert_keeps(new, old)


@pytest.mark.parametrize("name", BATCH_INPUTS)
def test_an_output_that_a_release_left_unfinished_is_resumed(release, routers, tmp_path, name):
    source, output = tmp_path / name, tmp_path / "out.jsonl"
    source.write_bytes(BATCH_INPUTS[name])
    old_run = run_batch(release, routers["old", "old"], source, output)
    whole = read_records(output)
    output.write_bytes(output.read_bytes().split(b"\n", 1)[1])

    new_run = run_batch(TODAY, routers["new", "new"], source, output, "--resume")
    assert new_run.returncode == old_run.returncode, new_run.stderr
    first, *rest = read_records(output)
    assert_keeps(first, whole[0])
    for new, old in zip(rest, whole[1:], strict=True):
        if "error" in old:
            # A failed line is sent again, so its record is today's, which has a checksum.
            assert_keeps(new, old)
            assert "checksum" in new
        else:
            assert new == old


def accepts(router, key):
    with Client(router.address, api_key=key) as client:
        try:
            client.model_info(timeout=10)
        except DemaskError as error:
            assert error.code.name == "UNAUTHENTICATED"
            return False
    return True


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_admits_the_callers_that_it_admitted(release, shards, tmp_path, encoding):
    key_file = tmp_path / "keys"
    key_file.write_text(KEY_FILE, encoding=encoding)
    flags = {"shard": shards["new"].address, "api_key_file": key_file}
    candidates = ["first-key", "second-key", "# callers", "other-key", None]
    with release.start("router", **flags) as old, TODAY.start("router", **flags) as new:
        for version, router in ((release, old), (TODAY, new)):
            version.check_server(router)
            accepted = [key for key in candidates if accepts(router, key)]
            assert accepted == ["first-key", "second-key"]


def test_an_old_router_reaches_a_new_shard_with_keys_and_mutual_tls(release, tmp_path):
    key_file = tmp_path / "keys"
    key_file.write_text(KEY_FILE)
    pem = issue(tmp_path, "fleet", "127.0.0.1")
    listen = {"tls_cert": pem.cert, "tls_key": pem.key, "tls_client_ca": pem.ca}
    access = {"shard_cert": pem.cert, "shard_key": pem.key, "shard_ca": pem.ca}
    with (
        TODAY.start("shard", api_key_file=key_file, **listen) as shard,
        release.start("router", shard=shard.address, shard_api_key="first-key", **access) as router,
    ):
        TODAY.check_server(shard)
        release.check_server(router)
        with Client(router.address) as client:
            assert client.generate(user("Sort 5, 3, 9, 1")).text == "1, 3, 5, 9"

"""The protos, and what must stay in step with them."""

import re
import subprocess
from dataclasses import fields

from demask import Options
from demask.v1 import inference_pb2 as pb
from demask_common.settings import Settings
from protos.write_settings import fresh_files
from tests.support.checkpoints import ROOT


def test_the_committed_stubs_are_fresh(tmp_path):
    subprocess.run(["make", "--silent", "stubs", f"STUBS={tmp_path}"], cwd=ROOT, check=True)
    fresh, committed = (
        {path.name: path.read_text() for path in (folder / "demask" / "v1").glob("*_pb2*")}
        for folder in (tmp_path, ROOT / "client")
    )
    assert fresh == committed, "run `make protos`"


def test_all_that_is_written_from_the_settings_is_fresh():
    for path, text in fresh_files().items():
        assert path.read_text(encoding="utf-8") == text, "run `make protos`"


def test_the_proto_the_servers_and_the_client_know_the_same_settings():
    decoding = set(pb.Decoding.DESCRIPTOR.fields_by_name)
    request = set(pb.GenerateRequest.DESCRIPTOR.fields_by_name) - {
        "chat",
        "text",
        "token_ids",
        "decoding",
    }
    assert {field.name for field in fields(Settings)} == decoding
    assert set(Options.__annotations__) == decoding | request


def test_one_file_imports_sglang():
    sources = [
        path
        for package in ("client", "common", "launcher", "router", "shard")
        for path in (ROOT / package).rglob("*.py")
    ]
    importers = [
        path.name
        for path in sources
        if re.search(r"^\s*(import|from) sglang\b", path.read_text(), re.MULTILINE)
    ]
    assert importers == ["engine.py"]

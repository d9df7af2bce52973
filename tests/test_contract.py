"""The protos, and what must stay in step with them."""

import ast
import re
import subprocess
from dataclasses import fields

import pytest

from demask import Options
from demask.v1 import inference_pb2 as pb
from demask_common.settings import Settings
from protos.write_settings import fresh_files
from tests.support.checkpoints import ROOT

# What each package must not import. Inside the shard, imports point one way.
FORBIDDEN = {
    "client/demask": ["demask_"],
    "common/demask_common": ["demask_router", "demask_shard", "demask_launcher"],
    "router/demask_router": ["demask_shard", "demask_launcher"],
    "shard/demask_shard": ["demask_router", "demask_launcher"],
    "shard/demask_shard/engine": ["demask_shard.server"],
    "shard/demask_shard/decoding": [f"demask_shard.{name}" for name in ("server", "engine", "models")],
    "shard/demask_shard/models": [f"demask_shard.{name}" for name in ("server", "engine", "decoding")],
    "shard/demask_shard/kernels": [f"demask_shard.{name}" for name in ("server", "engine", "decoding", "models")],
}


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
    request = set(pb.GenerateRequest.DESCRIPTOR.fields_by_name) - {"chat", "text", "token_ids", "decoding"}
    assert {field.name for field in fields(Settings)} == decoding
    assert set(Options.__annotations__) == decoding | request


def test_one_file_imports_sglang():
    sources = [
        path
        for package in ("client", "common", "launcher", "router", "shard")
        for path in (ROOT / package).rglob("*.py")
    ]
    importers = [
        path.name for path in sources if re.search(r"^\s*(import|from) sglang\b", path.read_text(), re.MULTILINE)
    ]
    assert importers == ["engine.py"]


@pytest.mark.parametrize("package", FORBIDDEN)
def test_imports_point_one_way(package):
    for path in (ROOT / package).rglob("*.py"):
        modules = [node.module for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ImportFrom)]
        assert not [module for module in modules if module.startswith(tuple(FORBIDDEN[package]))], path

"""guidellm's benchmark, with the request body that it sends by default."""

import json
import subprocess

from demask_shard.models.loading.checkpoint import DEMO_MODEL
from tests.support.checkpoints import ROOT
from tests.support.servers import Stack

GUIDELLM = ROOT / ".venv-clients" / "bin" / "guidellm"


def test_every_request_succeeds_with_the_tokens_that_it_asked_for(tmp_path):
    report = tmp_path / "report.json"
    with Stack(1, {"http_port": 0}) as stack:
        arguments = {
            "--backend": f"kind=openai_http,target={stack.router.http_url.removesuffix('/v1')}",
            "--tokenizer": f"kind=huggingface_auto,model={DEMO_MODEL}",
            "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
            "--profile": "kind=synchronous",
            "--constraint": "kind=max_requests,count=4",
            "--output": f"kind=json,path={report}",
        }
        command = [GUIDELLM, "run", *(word for pair in arguments.items() for word in pair)]
        environment = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1"}
        subprocess.run(command, env=environment, cwd=tmp_path, check=True)
    [benchmark] = json.loads(report.read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert [request["output_tokens"] for request in requests["successful"]] == [16] * 4
    assert not requests["errored"]

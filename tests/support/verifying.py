"""`demask verify` with the engine in the test's own process, where a fault can be planted."""

from types import SimpleNamespace

from demask_shard.server.link import Setup
from demask_shard.server.options import ShardConfig, ShardOptions
from demask_shard.server.worker import start
from demask_shard.verifying.options import VerifyOptions
from demask_shard.verifying.trial import lead
from demask_shard.verifying.verification import Verification


def verified(flags, plant=lambda engine: None, defaults=None, **options):
    result = SimpleNamespace(lines=[])

    def run_here(config, trial):
        worker = start(Setup(config, rank=0, scratch="", peers=[]))
        plant(worker.engine)
        result.outcome = lead(worker.engine, worker.ready.description.model, trial)
        return result.outcome

    shard = ShardOptions(**{"device": "cpu", "kv_tokens": 4096} | flags)
    config = ShardConfig(shard, defaults=defaults or {})
    verification = Verification(
        config, VerifyOptions(**{"max_tokens": 8} | options), result.lines.append
    )
    result.agrees = verification.run(run_here)
    result.text = "\n".join(result.lines)
    result.differing = [each.stage for each in result.outcome.differences if not each.is_explained]
    return result

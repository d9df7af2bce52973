from dataclasses import dataclass

from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    output: str = option(
        "-", "With --input: the JSON Lines file to write, or - for standard output."
    )
    concurrency: int = option(64, "With --input: most requests in flight.", low=1, high=4096)
    input_format: str = option(
        "auto", "With --input: how its lines are read.", choices=("auto", "jsonl", "text")
    )
    resume: bool = option(
        False, "With --input: keep the answers in --output, and send only the lines that are left."
    )
    server_wait: float = option(
        30.0, "With --input: seconds to wait for a server that is lost midway.", low=0
    )

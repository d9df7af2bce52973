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

from dataclasses import dataclass

from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class VerifyOptions:
    reference: str = option(
        "plain",
        "'plain' is demask's own float32 path, and 'transformers' that library's class.",
        choices=("plain", "transformers"),
    )
    prompt: tuple[str, ...] = option(
        (), "A sample message, in place of the usual ones; repeatable."
    )
    max_tokens: int = option(32, "The length of each sample's answer.", low=1, high=1024)
    dump: str | None = option(None, "A safetensors file to write this run's tensors to.")
    compare: str | None = option(None, "Another run's --dump, which then is the reference.")

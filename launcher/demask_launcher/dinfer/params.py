import logging
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, get_args

from demask.v1 import inference_pb2 as pb
from demask_common.checks import SPECS, settings_read
from demask_common.settings import CACHE_SETTINGS, NO_CACHE

log = logging.getLogger(__name__)

RULES = ("threshold", "hierarchy", "fixed", "soft", "joint", "credit", "indel", "scheduled")
NUMBERS: dict[Any, Any] = {int: Integral, float: Real}  # numpy's scalars are these too
BATCHING_HINTS = ("prefilling_limit", "mini_batch_size", "batch_size", "use_naive_batching")


@dataclass(kw_only=True)
class SamplingParams:
    """dInfer's settings with its defaults, and those of the rules that it lacks.

    docs/decoding.md explains each.
    """

    parallel_decoding: str = "threshold"
    threshold: float = 0.9
    low_threshold: float = 0.6
    use_credit: bool = False
    steps: int = 32
    edit_threshold: float = 0.0
    max_post_edit_steps: int = 16
    penalty_lambda: float = 0.0
    temperature: float = 0.0
    seed: int | None = None  # row i of a call uses seed + i
    use_bd: bool | None = None  # None, here and for the ids, means the model's own
    cache: str | None = "dual"  # None and "" mean no cache
    cont_weight: float = 0.3
    prefix_look: int = 16
    after_look: int = 16
    warmup_steps: int = 4
    early_stop: bool = True
    mask_id: int | None = None
    eos_id: int | None = None
    max_length: int = 4096
    prefilling_limit: int = 256
    mini_batch_size: int = 1
    batch_size: int = 1
    use_naive_batching: bool = False
    ep_size: int = 1
    enable_torch_compile: bool = True

    def __post_init__(self) -> None:
        self._validate()
        hints = [
            name for name in BATCHING_HINTS if getattr(self, name) != getattr(SamplingParams, name)
        ]
        if hints:
            log.warning(
                "%s: no effect, as demask batches all rows and prompts at every step",
                ", ".join(hints),
            )

    def options_for(self, model: pb.ModelInfo) -> dict[str, Any]:
        """Keywords for Client.generate.

        As in dInfer, settings of other rules and loops play no part.
        """
        self._validate()  # fields may have been assigned since
        if self.use_bd not in (None, model.loop == "block_diffusion"):
            raise ValueError(
                f"use_bd={self.use_bd} does not fit {model.name}, which uses the {model.loop} loop"
            )
        if self.mask_id is not None and not (
            model.HasField("mask_id") and model.mask_id == self.mask_id
        ):
            raise ValueError(
                f"mask_id={self.mask_id} differs from the one that the model was started with"
            )
        if self.eos_id is not None and not 0 <= self.eos_id < model.vocab_size:
            raise ValueError(
                f"eos_id holds {self.eos_id}, outside the vocabulary of 0 to {model.vocab_size - 1}"
            )
        rule = self.parallel_decoding
        if self.use_credit and rule == "threshold":
            rule = "credit"
        read = settings_read(model, rule)
        if not self.cache or self.cache in NO_CACHE:
            read -= set(CACHE_SETTINGS)
        options = {name: value for name, value in vars(self).items() if name in read}
        if "cache" in options:
            options["cache"] = self.cache or ""
        if model.rules or rule != "threshold":
            options["rule"] = rule
        if self.eos_id is not None:
            options |= {"ignore_eos": True, "stop_token_ids": [self.eos_id]}
        return options

    def _validate(self) -> None:
        if self.parallel_decoding not in RULES:
            raise ValueError(
                f"parallel_decoding must be one of {', '.join(RULES)}, "
                f"not {self.parallel_decoding!r}"
            )
        for field in fields(self):
            name, value = field.name, getattr(self, field.name)
            kinds = [NUMBERS.get(kind, kind) for kind in get_args(field.type) or [field.type]]
            if not isinstance(value, tuple(kinds)):
                raise ValueError(
                    f"{name} must be of type {getattr(field.type, '__name__', field.type)}, "
                    f"not {value!r}"
                )
            if name not in SPECS or value is None:
                continue
            if violation := SPECS[name].violation(value):
                raise ValueError(f"{name} {violation}")

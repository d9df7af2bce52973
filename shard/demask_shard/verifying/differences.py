"""How far two runs are apart, and how far their precision explains."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from demask_shard.kernels.weights import WeightFormat
from demask_shard.models.layers.backend import Backend

# The share of its norm by which one stage may move a token's vector. docs/verifying.md has the
# errors that were measured against these.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2, "fp8": 0.2}
MEDIAN_SHARE = 1 / 3  # of a tolerance, which the typical token may use
# This share of tokens may exceed the bound, because rounding changed their experts.
REROUTED_SHARE = 0.02
WHOLE_MODEL_FACTOR = 3  # A generation's errors have added up over all layers.


class Difference(NamedTuple):
    """Of one stage, when both runs give it the same input."""

    stage: str
    shape: tuple[int, ...]
    median_error: float
    largest_error: float
    tolerance: float
    rows_beyond: int  # Their errors exceed the tolerance, and no near tie explains that.
    is_explained: bool
    statistics: dict[str, str]  # of each run's output, and of the worst row

    @classmethod
    def of(
        cls,
        stage: str,
        got: Tensor,
        expected: Tensor,
        errors: Tensor,
        tolerance: float,
        spare: int = 0,
    ) -> "Difference":
        """`errors` has one for each row, and `spare` rows may exceed the tolerance."""
        beyond = int((errors > tolerance).sum())
        median = float(errors.median())
        is_close = beyond <= spare and median <= MEDIAN_SHARE * tolerance
        worst = int(errors.argmax())
        column = int((got[worst] - expected[worst]).abs().nan_to_num(math.inf).argmax())
        statistics = {
            "engine": _statistics(got),
            "reference": _statistics(expected),
            "worst value": (
                f"row {worst}, column {column}: {got[worst, column]:.6g} "
                f"in place of {expected[worst, column]:.6g}"
            ),
        }
        return cls(
            stage,
            tuple(got.shape),
            median_error=median,
            largest_error=float(errors.max()),
            tolerance=tolerance,
            rows_beyond=beyond,
            is_explained=is_close and bool(got.isfinite().all()),
            statistics=statistics,
        )


class Predictions(NamedTuple):
    """What the engine made of some rows: each one's likeliest token, and its log-probability."""

    token_ids: Tensor
    logprobs: Tensor


class Agreement(NamedTuple):
    """Between the engine's predictions and the reference's logits for the same rows."""

    rows: int
    same_tokens: int
    error: float
    tolerance: float

    @property
    def is_explained(self) -> bool:
        return self.error <= self.tolerance

    @classmethod
    def of(
        cls, steps: Iterable[tuple[Predictions, Tensor]], mask_id: int, precision: str
    ) -> "Agreement":
        """Errors are in standard deviations of a row's logits, since models differ in scale."""
        errors, regrets = [], []
        for predictions, logits in steps:
            logprobs = logits.log_softmax(-1)
            chosen = logprobs.gather(1, predictions.token_ids.long()[:, None])[:, 0]
            if mask_id >= 0:
                logprobs[:, mask_id] = -math.inf  # It is never chosen.
            regret = logprobs.amax(-1) - chosen
            errors.append(
                torch.maximum(regret, (predictions.logprobs - chosen).abs()) / logits.std(-1)
            )
            regrets.append(regret)
        # In 16 bits, many tokens meet other experts somewhere, so only the typical row counts.
        quantile = 0.95 if precision == "float32" else 0.5
        every_error = torch.cat(errors).nan_to_num(math.inf)
        return cls(
            rows=len(every_error),
            same_tokens=int((torch.cat(regrets) == 0).sum()),
            error=float(every_error.quantile(quantile, interpolation="higher")),
            tolerance=TOLERANCES[precision] * WHOLE_MODEL_FACTOR,
        )


def precision_of(backend: Backend) -> str:
    if WeightFormat.FP8_ROWS in (backend.expert_format, backend.dense_format):
        return "fp8"
    return str(backend.dtype).removeprefix("torch.")


def row_errors(got: Tensor, expected: Tensor, given: Tensor | None = None) -> Tensor:
    """Each row's error as a share of its norm, or of its input's where a layer cancels that."""
    norms = expected.norm(dim=-1)
    if given is not None:
        norms = torch.maximum(norms, given.norm(dim=-1))
    errors: Tensor = (got - expected).norm(dim=-1) / norms.clamp_min(torch.finfo().tiny)
    return errors.nan_to_num(math.inf, posinf=math.inf)


def _statistics(values: Tensor) -> str:
    text = f"mean {values.mean():.4g}, deviation {values.std():.4g}"
    text += f", from {values.min():.4g} to {values.max():.4g}"
    not_finite = int((~values.isfinite()).sum())
    return f"{text}, {not_finite} not finite" if not_finite else text

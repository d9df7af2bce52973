"""What `demask verify` prints."""

from collections.abc import Iterator, Sequence

from demask_shard.verifying.differences import MEDIAN_SHARE, Agreement, Difference


def stage_table(differences: Sequence[Difference]) -> Iterator[str]:
    yield f"{'stage':<12}{'shape':<18}{'median error':>14}{'largest':>10}{'allowed':>10}"
    for each in differences:
        errors = f"{each.median_error:>14.1e}{each.largest_error:>10.1e}{each.tolerance:>10.1e}"
        verdict = "ok" if each.is_explained else "DIFFERS"
        if each.is_explained and each.rows_beyond:
            verdict += f", with other experts for {each.rows_beyond} token(s)"
        yield f"{each.stage:<12}{list(each.shape)!s:<18}{errors}  {verdict}"


def first_difference(difference: Difference) -> Iterator[str]:
    yield (
        f"The first stage that differs is {difference.stage}. Of its {difference.shape[0]} rows, "
        f"{difference.rows_beyond} are further off than {difference.tolerance:.1e}. "
        f"The median error is {difference.median_error:.1e}, and "
        f"{MEDIAN_SHARE * difference.tolerance:.1e} is allowed."
    )
    for name, text in difference.statistics.items():
        yield f"  {name + ':':<13}{text}"


def agreement_line(agreement: Agreement, reference: str) -> str:
    return (
        f"In the generation, {reference} picks the same token for {agreement.same_tokens} of "
        f"{agreement.rows} predictions. The error is {agreement.error:.1e}, and "
        f"{agreement.tolerance:.1e} is allowed: {'ok' if agreement.is_explained else 'DIFFERS'}"
    )

"""`make demo`: starts a router and a shard, streams a few answers and exits."""

import click

from demask import Client, DemaskError
from demask_launcher.child import serving
from demask_launcher.display import show_answer

PROMPTS = [
    "Convert to JSON: Alice is 30 years old, lives in Paris and works as a doctor. "
    "Omar is an engineer from Cairo, aged 45. Mia, 27, is a pilot in Tokyo.",
    (
        "Sort these numbers: 42, 7, 93, 15, 68, 3, 77, 21, 56, 88, 34, 9, "
        "61, 50, 12, 99, 28, 73, 45, 84, 19, 66, 31, 5"
    ),
    "What is 17 + 8 - 5 + 19 - 12 + 20 + 6 - 14?",
]


@click.command()
@click.option("--model", help="A checkpoint folder or hub id. Default: the bundled demo model.")
def main(model: str | None) -> None:
    with serving(model=model) as address, Client(address) as client:
        for prompt in PROMPTS:
            click.secho(f"\n> {prompt}", bold=True)
            try:
                show_answer(client, [{"role": "user", "content": prompt}], max_tokens=256)
            except DemaskError as error:
                raise click.ClickException(str(error)) from None


if __name__ == "__main__":
    main()

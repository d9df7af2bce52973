"""The checks themselves: they report what breaks a caller, and nothing else."""

from dataclasses import make_dataclass
from typing import TypedDict

import click
import pytest

from tests.compat.comparison import breaking_changes
from tests.compat.scripts.print_surface import describe_command, describe_function, describe_value
from tests.compat.versions import MissingReleaseError, Version, export_release


def command_with(*options):
    return describe_command("run", click.Command("run", params=list(options)))


def device_flag(choices=("cpu", "cuda"), envvar="DEMASK_DEVICE", **details):
    return click.Option(["--device"], type=click.Choice(choices), envvar=envvar, **details)


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ([device_flag(), click.Option(["--new"])], []),
        ([device_flag(choices=["auto", "cpu", "cuda"])], []),
        ([], ["run --device is gone"]),
        ([device_flag(choices=["cpu"])], ["run --device lost ['cuda'] from its choices"]),
        ([device_flag(envvar=None)], ["run --device lost ['DEMASK_DEVICE'] from its variables"]),
        ([device_flag(required=True)], ["run --device is now required"]),
        ([device_flag(), click.Option(["--new"], required=True)], ["run --new is now required"]),
    ],
)
def test_changes_to_flags(options, changes):
    assert breaking_changes(command_with(device_flag()), command_with(*options)) == changes


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (lambda a=0, b=1, new=2, *, newer=3, c=4, **renamed: None, []),
        (lambda a, b=1, **options: None, ["f(c) is gone"]),
        (lambda a, b=1, *, c=2: None, ["f(**) is gone"]),
        (lambda a, b, *, c=2, **options: None, ["f(b) is now required"]),
        (lambda a, b=1, *, c=2, new, **options: None, ["f(new) is now required"]),
        (lambda a, new=0, b=1, *, c=2, **options: None, ["f(b) changed its position from 1 to 2"]),
        (
            lambda a, /, b=1, *, c=2, **options: None,
            ["f(a) changed its kind from 'positional or keyword' to 'positional-only'"],
        ),
    ],
)
def test_changes_to_parameters(function, changes):
    old = describe_function("f", lambda a, b=1, *, c=2, **options: None)
    assert breaking_changes(old, describe_function("f", function)) == changes


def test_a_new_function_may_have_required_parameters():
    assert breaking_changes({}, describe_function("f", lambda a: None)) == []


def test_a_lost_key_of_a_typed_dict_is_reported():
    class Old(TypedDict, total=False):
        seed: int
        steps: int

    class New(TypedDict, total=False):
        seed: int

    changes = breaking_changes(describe_value("Options", Old), describe_value("Options", New))
    assert changes == ["Options[steps] is gone"]


def test_a_lost_field_of_a_dataclass_is_reported():
    old = describe_value("Reply", make_dataclass("Reply", ["text", "seed"]))
    new = describe_value("Reply", make_dataclass("Reply", ["text"]))
    assert "Reply.seed is gone" in breaking_changes(old, new)


def test_a_process_that_falls_back_on_the_installed_code_is_caught(tmp_path):
    empty = Version("an empty folder", tmp_path)
    with pytest.raises(AssertionError, match="a process of an empty folder imported"):
        empty.run_python("-c", "import demask")


def test_a_missing_commit_says_what_to_do(tmp_path):
    with pytest.raises(MissingReleaseError, match="git fetch --unshallow"):
        export_release("0" * 40, tmp_path)

"""Prints the commands and the public Python names of the demask on PYTHONPATH, as JSON.

The argument is that version's pyproject.toml. comparison.py describes the output.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import sys
import textwrap
import tomllib
import typing
from pathlib import Path

import click
from google.protobuf.message import Message

# Callers reach these methods through Python's syntax, so they are public despite the underscores.
SPECIAL_METHODS = {
    "__init__",
    "__call__",
    "__enter__",
    "__exit__",
    "__aenter__",
    "__aexit__",
    "__iter__",
    "__aiter__",
}


def describe_command(name, command):
    surface = {name: {}}
    arguments = [each for each in command.params if isinstance(each, click.Argument)]
    for position, argument in enumerate(arguments):
        surface[f"{name} argument {position}"] = describe_input(name, argument)
    for option in command.params:
        if isinstance(option, click.Option):
            for spelling in [*option.opts, *option.secondary_opts]:
                entry = describe_input(name, option)
                entry["takes_value"] = not option.is_flag
                surface[f"{name} {spelling}"] = entry
    if isinstance(command, click.Group):
        context = click.Context(command)
        for subcommand in command.list_commands(context):
            found = command.get_command(context, subcommand)
            surface |= describe_command(f"{name} {subcommand}", found)
    return surface


def describe_input(command_name, parameter):
    """Describes a flag or an argument of a command."""
    variables = parameter.envvar or []
    entry = {
        "owner": command_name,
        "required": parameter.required,
        "variables": [variables] if isinstance(variables, str) else list(variables),
    }
    if isinstance(parameter.type, click.Choice):
        entry["choices"] = [str(choice) for choice in parameter.type.choices]
    if parameter.multiple:
        entry["repeatable"] = True
    return entry


def describe_exports(module):
    surface = {}
    for name in module.__all__:
        surface |= describe_value(f"{module.__name__}.{name}", getattr(module, name))
    return surface


def describe_stubs(package):
    """Generated modules have no `__all__`, so this takes what they define and do not import."""
    surface = {}
    for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
        module = importlib.import_module(found.name)
        for name, value in vars(module).items():
            if inspect.ismodule(value) or (inspect.isfunction(value) and not is_ours(value)):
                continue
            if is_public(name):
                surface |= describe_value(f"{found.name}.{name}", value)
    return surface


def describe_value(name, value):
    if typing.is_typeddict(value):
        return describe_typed_dict(name, value)
    if inspect.isclass(value) and issubclass(value, Message):
        return describe_message(name, value.DESCRIPTOR)
    if inspect.isclass(value):
        return describe_class(name, value)
    if inspect.isfunction(value) or inspect.ismethod(value):
        return describe_function(name, value)
    return {name: {}}


def describe_typed_dict(name, typed_dict):
    surface = {name: {}}
    for key in typed_dict.__annotations__:
        required = key in typed_dict.__required_keys__
        surface[f"{name}[{key}]"] = {"owner": name, "required": required}
    return surface


def describe_message(name, descriptor):
    surface = {name: {}}
    for member in [*descriptor.fields_by_name, *descriptor.enum_values_by_name]:
        surface[f"{name}.{member}"] = {}
    for nested in descriptor.nested_types:
        surface |= describe_message(f"{name}.{nested.name}", nested)
    return surface


def describe_class(name, cls):
    """Members count wherever they are defined, so moving one to a base class changes nothing."""
    surface = {name: {"bases": [base.__name__ for base in cls.__mro__ if not is_ours(base)]}}
    members = set()
    for base in filter(is_ours, cls.__mro__):
        members.update(vars(base))
        members.update(instance_attributes(base))
    if dataclasses.is_dataclass(cls):
        members.update(field.name for field in dataclasses.fields(cls))
    for member in sorted(members):
        if is_public(member) or member in SPECIAL_METHODS:
            surface |= describe_value(f"{name}.{member}", getattr(cls, member, None))
    return surface


def instance_attributes(cls):
    """Finds `self.name = ...` in the source, since making an instance may start servers."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    for node in ast.walk(tree):
        is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_assigned and ast.unparse(node.value) == "self":
            yield node.attr


def describe_function(name, function):
    surface = {name: {"callable": True, "awaited": inspect.iscoroutinefunction(function)}}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        # Callers never spell the names of *args and **kwargs, so those names may change.
        if parameter.kind is parameter.VAR_POSITIONAL:
            surface[f"{name}(*)"] = {}
        elif parameter.kind is parameter.VAR_KEYWORD:
            surface[f"{name}(**)"] = {}
        else:
            surface[f"{name}({parameter.name})"] = {
                "owner": name,
                "required": parameter.default is parameter.empty,
                "kind": parameter.kind.description,
                "position": None if parameter.kind is parameter.KEYWORD_ONLY else position,
            }
    return surface


def is_public(name):
    return not name.startswith("_")


def is_ours(value):
    return value.__module__.startswith("demask")


def main():
    project = tomllib.loads(Path(sys.argv[1]).read_text())["project"]
    command = pkgutil.resolve_name(project["scripts"]["demask"])
    names = describe_exports(importlib.import_module("demask"))
    names |= describe_exports(importlib.import_module("demask_launcher"))
    surfaces = {
        "commands": describe_command("demask", command),
        "names": names,
        "stubs": describe_stubs(importlib.import_module("demask.v1")),
    }
    print(json.dumps(surfaces))


if __name__ == "__main__":
    main()

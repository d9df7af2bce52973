"""The shard's options, as dInfer's class takes them."""

import os
from collections.abc import Mapping
from dataclasses import fields
from typing import Any, get_args, get_origin

from demask_common.options import spec_of
from demask_launcher.dinfer.names import PARAMETERS
from demask_shard.server.options import ShardOptions


def checked_engine_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Raises ValueError, so that a mistake is found before any process starts."""
    declared = {field.name: field for field in fields(ShardOptions)}
    checked = {}
    for name, value in options.items():
        if name not in declared:
            raise ValueError(f"engine_options has no {name!r}; it has: {', '.join(declared)}")
        if parameter := PARAMETERS.get(f"--{name.replace('_', '-')}"):
            raise ValueError(f"engine_options cannot set {name}: use {parameter}")
        if value is None:
            continue
        annotation = declared[name].type
        kind: Any = (get_args(annotation) or [annotation])[0]
        if get_origin(annotation) is tuple:
            raise ValueError(f"engine_options cannot set {name}, which only SGLang reads")
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if type(value) is not kind and not (kind is float and type(value) is int):
            raise ValueError(f"engine_options: {name} takes {kind.__name__}, not {value!r:.80}")
        if violation := spec_of(declared[name]).violation(value):
            raise ValueError(f"engine_options: {name} {violation}")
        checked[name] = value
    return checked

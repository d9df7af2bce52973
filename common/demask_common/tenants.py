"""Tenants are callers with names, keys and limits. A TOML file has a table for each."""

import re
import tomllib
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from demask_common.errors import StartupError
from demask_common.settings import INT32_MAX
from demask_common.text import decode_text

NAME = re.compile(r"\w[\w.@ -]{0,63}")
# Each limit is a whole number, from the first of these to the second.
LIMITS = {
    "max_in_flight": (1, INT32_MAX),
    "tokens_per_minute": (1, 2**53),
    "min_priority": (-INT32_MAX - 1, INT32_MAX),
}
ENTRIES = ("keys", *LIMITS, "private_cache")
TOML_HINT = (
    'Use straight quotes, and true or false in lower case. A name needs quotes, as in ["a@b.org"], '
    "unless it has only ASCII letters, digits, _ and -"
)


@dataclass(frozen=True)
class Tenant:
    name: str
    max_in_flight: int | None = None
    tokens_per_minute: int | None = None
    min_priority: int | None = None  # the most urgent that it may use
    private_cache: bool = False


UNNAMED = Tenant("unnamed")  # whoever calls with a plain API key, or needs none


def read_tenants(file: str) -> dict[str, Tenant]:
    """Returns the tenants by their keys. No error quotes a key."""
    try:
        return _tenants_in(tomllib.loads(decode_text(Path(file).read_bytes())))
    except OSError as error:
        problem = error.strerror
    except UnicodeError:
        problem = "it is neither UTF-8 nor UTF-16"
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        problem = f"it is not TOML: {error}. {TOML_HINT}"
    except ValueError as error:
        problem = str(error)
    raise StartupError(f"cannot use --tenant-file {file}: {problem}")


def _tenants_in(tables: dict[str, Any]) -> dict[str, Tenant]:
    tenants: dict[str, Tenant] = {}
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ValueError(
                "every entry must come after a tenant's heading in single brackets, such as [alice]"
            )
        tenant = _tenant_of(name, table)
        for key in _keys_of(name, table):
            if tenants.setdefault(key, tenant) is not tenant:
                raise ValueError(f"{name} and {tenants[key].name} have a key in common")
    if not tables:
        raise ValueError("it holds no tenant")
    return tenants


def _tenant_of(name: str, table: dict[str, Any]) -> Tenant:
    if not NAME.fullmatch(name):
        allowed = "up to 64 letters, digits, spaces and _ . @ -"
        raise ValueError(
            f"the name {name!r:.80} must begin with a letter, digit or _, and be {allowed}"
        )
    if name == UNNAMED.name:
        raise ValueError(f"the name {name} is kept for callers that are no tenant")
    for entry, value in table.items():
        if isinstance(value, dict):
            raise ValueError(
                f"{name} holds a table. Each tenant has a heading of its own, "
                "and a name with a dot needs quotes"
            )
        if entry not in ENTRIES:
            # One that is no misspelling may be a key in the wrong place, so it is not quoted.
            which = f" {entry!r}" if get_close_matches(entry, ENTRIES) else ""
            raise ValueError(
                f"{name} has an unknown entry{which}; these are known: {', '.join(ENTRIES)}"
            )
    for entry, (low, high) in LIMITS.items():
        value = table.get(entry, low)
        if type(value) is not int or not low <= value <= high:
            raise ValueError(f"{entry} of {name} must be a whole number from {low} to {high}")
    if not isinstance(table.get("private_cache", False), bool):
        raise ValueError(f"private_cache of {name} must be true or false")
    return Tenant(name, **{entry: value for entry, value in table.items() if entry != "keys"})


def _keys_of(name: str, table: dict[str, Any]) -> list[str]:
    keys = table.get("keys")
    if not (isinstance(keys, list) and all(isinstance(key, str) for key in keys)):
        raise ValueError(f'{name} needs a list of keys, as in keys = ["sk-..."]')
    stripped = [key.strip() for key in keys]
    if not all(key and key.isascii() and key.isprintable() for key in stripped):
        raise ValueError(f"the keys of {name} must be printable ASCII, and not empty")
    if any("," in key for key in stripped):
        raise ValueError(f'a key of {name} has a comma; list keys as in ["sk-1", "sk-2"]')
    return stripped

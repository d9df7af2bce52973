"""Finds the changes between two surfaces that would break a caller.

A surface maps each public name, such as "demask shard --tp" or "demask.Client.generate(prompt)",
to a dictionary of its properties. A property that is a list may gain items. Any other must stay
as it is, apart from these two:

- `required` says that a caller must give this flag or parameter. It may become false.
- `owner` names the command or function that the flag or parameter belongs to.
"""


def breaking_changes(old, new):
    """Returns one sentence for each change."""
    changes = []
    for name in old:
        if name in new:
            changes += _changed_properties(name, old[name], new[name])
        else:
            changes.append(f"{name} is gone")
    for name, properties in new.items():
        was_required = old.get(name, {}).get("required")
        if properties.get("required") and not was_required and properties["owner"] in old:
            changes.append(f"{name} is now required")
    return changes


def _changed_properties(name, old, new):
    changes = []
    for key, before in old.items():
        if key in ("required", "owner"):
            continue
        after = new.get(key)
        if isinstance(before, list):
            lost = [item for item in before if item not in (after or [])]
            if lost:
                changes.append(f"{name} lost {lost} from its {key}")
        elif after != before:
            changes.append(f"{name} changed its {key} from {before!r} to {after!r}")
    return changes


def assert_nothing_breaks(old, new):
    changes = breaking_changes(old, new)
    assert not changes, "\n".join(changes)

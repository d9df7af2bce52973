"""From a caller's JSON schema to one that llguidance enforces in full.

The result may be narrower than the original, but never wider: what fits it fits the original.
"""

import math
from typing import Any
from urllib.parse import unquote

from jsonschema import Draft3Validator, Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from demask.errors import DemaskError, invalid, unsupported

Schema = dict[str, Any]

SUBSCHEMAS = ("items", "additionalItems", "additionalProperties")
SUBSCHEMA_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
SUBSCHEMA_MAPS = ("properties", "patternProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
PLAIN_KEYWORDS = (
    *("type", "const", "enum", "required", "pattern", "multipleOf", *BOUNDS),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
)
# A keyword that is in none of these lists is an annotation, as JSON Schema defines it.
UNSUPPORTED_KEYWORDS = (
    *("not", "if", "contains", "uniqueItems", "propertyNames", "$dynamicRef", "$recursiveRef"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "x-guidance"),
)
NEUTRAL_VALUES: Schema = {"uniqueItems": [False], "propertyNames": [True, {}, {"type": "string"}]}

NATIVE_FORMATS = (
    *("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"),
)
UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%d[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
# What each format stands for. The empty ones describe a value and rule nothing out.
FORMATS: dict[str, Schema] = {
    **{name: {"format": name} for name in NATIVE_FORMATS},
    **{name: {"format": "uri"} for name in ("url", "uri-reference", "iri", "iri-reference")},
    **{f"uuid{version}": {"pattern": UUID % version} for version in range(1, 9)},
    **{name: {} for name in ("password", "binary", "path", "file-path", "directory-path")},
    **{name: {} for name in ("float", "double", "enum")},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "int32": {"minimum": -(2**31), "maximum": 2**31 - 1},
    "int64": {"minimum": 1 - 2**53, "maximum": 2**53 - 1},
}
LARGEST_NUMBER = 2**53 - 1  # llguidance holds numbers as doubles.
DEFINITIONS = "#/$defs/"


def enforceable(schema: Any, field: str) -> Schema:
    """The result has no annotations, and each of its references names an entry of its `$defs`."""
    return _Rewriter(schema, field).rewrite()


def resolve(schema: Any, definitions: Schema) -> Any:
    """Follows the references of an enforceable schema, while they have no keyword beside them."""
    for _ in definitions:  # A longer chain is a cycle.
        if not _is_reference(schema):
            break
        schema = definitions[schema["$ref"].removeprefix(DEFINITIONS)]
    return schema


def _is_reference(schema: Any) -> bool:
    return isinstance(schema, dict) and schema.keys() == {"$ref"}


class _Rewriter:
    def __init__(self, root: Any, field: str) -> None:
        self._root = root
        self._field = field
        self._draft: Any = Draft202012Validator
        if isinstance(root, dict) and isinstance(root.get("$schema"), str):
            self._draft = validator_for(root, default=Draft202012Validator)
        self._names: dict[int, str] = {}  # by the identity of a reference's target
        self._targets: list[tuple[str, Any, Any, str]] = []  # that are still to be rewritten
        self._definitions: Schema = {}
        self._one_ofs: list[Schema] = []

    def rewrite(self) -> Schema:
        if self._draft is Draft3Validator:
            raise self._unsupported("draft 3", "#")
        if isinstance(self._root, dict) and "schema" in self._root and "name" in self._root:
            message = f"{self._field} must be the schema itself, without a name around it"
            raise invalid(message, self._field)
        self._check(self._root, "#")
        root = self._rewrite(self._root, self._root, "#")
        while self._targets:
            name, target, base, path = self._targets.pop()
            self._definitions[name] = self._rewrite(target, base, path)
        self._refuse_empty_cycles()
        for schema in self._one_ofs:
            self._separate_branches(schema)
        if root is False:
            raise invalid(f"{self._field} is false, which no answer fits", self._field)
        return {**({} if root is True else root), "$defs": self._definitions}

    def _check(self, schema: Any, path: str) -> None:
        try:
            # Patterns are left to llguidance, because Python's dialect is another.
            self._draft.check_schema(schema, format_checker=None)
        except SchemaError as error:
            place = "/".join([path, *map(str, error.absolute_path)])
            message = f"{self._field} is not a valid schema at {place:.200}: {error.message:.200}"
            raise invalid(message, self._field) from None

    def _refuse_empty_cycles(self) -> None:
        for definition in self._definitions.values():
            if _is_reference(resolve(definition, self._definitions)):
                raise invalid(f"{self._field} has a $ref that leads only to itself", self._field)

    def _unsupported(self, what: str, path: str) -> DemaskError:
        message = f"{self._field} uses {what:.200} at {path:.200}, which is not supported"
        return unsupported(message, self._field)

    def _rewrite(self, schema: Any, base: Any, path: str) -> Any:
        """`base` is the schema that "#" stands for here."""
        if isinstance(schema, bool):
            return schema
        if not isinstance(schema, dict):
            raise invalid(f"{self._field} has no schema at {path:.200}", self._field)
        if not str(schema.get("$id", "#")).startswith("#"):
            base = schema
        result: Schema = {}
        for keyword, value in schema.items():
            inner = f"{path}/{keyword}"
            if keyword in UNSUPPORTED_KEYWORDS and value not in NEUTRAL_VALUES.get(keyword, []):
                raise self._unsupported(keyword, path)
            if keyword == "$ref":
                result[keyword] = DEFINITIONS + self._name_of(str(value), base, path)
            elif keyword in SUBSCHEMA_MAPS:
                result[keyword] = {
                    key: self._rewrite(each, base, f"{inner}/{key}") for key, each in value.items()
                }
            elif keyword in SUBSCHEMA_LISTS and isinstance(value, list):
                result[keyword] = [
                    self._rewrite(each, base, f"{inner}/{i}") for i, each in enumerate(value)
                ]
            elif keyword in SUBSCHEMAS:
                result[keyword] = self._rewrite(value, base, inner)
            elif keyword in PLAIN_KEYWORDS:
                result[keyword] = value

        if isinstance(result.get("items"), list):  # Older drafts write tuples like this.
            result["prefixItems"] = result["items"]
            result["items"] = result.get("additionalItems", True)
        result.pop("additionalItems", None)
        if result.get("minProperties", 0) > max(1, len(result.get("required", []))):
            # A grammar cannot tell that a key is repeated, so it would count that key twice.
            raise self._unsupported("minProperties above both 1 and the required keys", path)
        self._narrow_numbers(result, path)
        if "format" in schema:
            self._add_format(result, schema["format"], path)
        if "oneOf" in result:
            self._one_ofs.append(result)
        if result.keys() == {"allOf"} and len(result["allOf"]) == 1:
            return result["allOf"][0]
        return result

    def _name_of(self, reference: str, base: Any, path: str) -> str:
        """Nothing is fetched: a reference can only point into the schema itself."""
        if reference != "#" and not reference.startswith("#/"):
            raise self._unsupported(f"a $ref that does not start with '#/' ({reference!r})", path)
        steps = unquote(reference).split("/")[1:]
        target = base
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                target = target[int(key) if isinstance(target, list) else key]
            except (LookupError, TypeError, ValueError):
                message = f"{self._field} has a $ref to {reference!r:.200}, where there is nothing"
                raise invalid(message, self._field) from None
        if id(target) not in self._names:
            if steps and (len(steps) != 2 or steps[0] != "$defs"):
                self._check(target, reference)  # The check of the root may not have reached it.
            self._names[id(target)] = f"d{len(self._names)}"
            self._targets.append((self._names[id(target)], target, base, reference))
        return self._names[id(target)]

    def _add_format(self, schema: Schema, name: str, path: str) -> None:
        if name not in FORMATS:
            raise self._unsupported(f"format {name!r}", path)
        if schema.keys() & FORMATS[name].keys():
            schema.setdefault("allOf", []).append(FORMATS[name])
        else:
            schema.update(FORMATS[name])

    def _narrow_numbers(self, schema: Schema, path: str) -> None:
        """A grammar reads decimal digits, but a validator rounds them to a double first."""
        for value in [schema.get("const"), *schema.get("enum", [])]:
            if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER:
                raise self._unsupported("a constant beyond 2^53", path)
        step = schema.get("multipleOf", 1)
        if step > LARGEST_NUMBER or step * 1024 % 1:
            raise self._unsupported(f"multipleOf {step} (it has no exact binary form)", path)

        for inclusive, exclusive, inward in (
            ("minimum", "exclusiveMinimum", 1),
            ("maximum", "exclusiveMaximum", -1),
        ):
            if isinstance(schema.get(exclusive), bool):  # as in draft 4
                is_exclusive = schema.pop(exclusive)
                if is_exclusive and inclusive in schema:
                    schema[exclusive] = schema.pop(inclusive)
            for keyword in schema.keys() & {inclusive, exclusive}:
                if schema[keyword] * inward > LARGEST_NUMBER:
                    raise self._unsupported(f"a {keyword} beyond 2^53", path)
                if abs(schema[keyword]) > LARGEST_NUMBER:
                    schema[keyword] = -inward * LARGEST_NUMBER
            if exclusive in schema and schema.get("type") != "integer":
                # 0.99999999999999999 is below 1 only until it is parsed, and llguidance lets 0
                # pass a bound of 0. So the bound moves inwards by one in its twelfth digit.
                bound = schema.pop(exclusive)
                decimals = 11 - math.floor(math.log10(abs(bound) or 1))
                inside = round(bound + inward * 10.0**-decimals, decimals)
                tighter = max if inward > 0 else min
                schema[inclusive] = tighter(inside, schema.get(inclusive, inside))

    def _separate_branches(self, schema: Schema) -> None:
        """llguidance takes a oneOf whose branches exclude each other, but sees through no $ref."""
        branches = [resolve(branch, self._definitions) for branch in schema["oneOf"]]
        if "anyOf" in schema or not all(isinstance(branch, dict) for branch in branches):
            return
        types = [branch.get("type") for branch in branches]
        if not all(isinstance(name, str) for name in types):
            return
        others = ["number" if name == "integer" else name for name in types if name != "object"]
        if len(set(others)) < len(others):
            return
        objects = [branch for branch in branches if branch["type"] == "object"]
        if len(objects) > 1:
            tag = self._find_tag(objects)
            if tag is None:
                return
            for branch in objects:  # pydantic leaves a tag with a default out of `required`.
                branch["required"] = list(dict.fromkeys([*branch.get("required", []), tag]))
        schema["anyOf"] = schema.pop("oneOf")

    def _find_tag(self, objects: list[Schema]) -> str | None:
        """A property whose constant value tells which of the objects a value is."""
        for key in objects[0].get("properties", {}):
            tags = [
                constants_of(resolve(each.get("properties", {}).get(key), self._definitions))
                for each in objects
            ]
            values = [value for constants in tags for value in constants]
            if all(tags) and all(values.count(value) == 1 for value in values):
                return str(key)
        return None


def constants_of(schema: Any) -> list[Any]:
    """The values that a schema lists, if it does."""
    if not isinstance(schema, dict):
        return []
    return [schema["const"]] if "const" in schema else list(schema.get("enum", []))

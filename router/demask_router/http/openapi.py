"""The OpenAPI document, which follows from the routes' bodies and replies."""

import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

from aiohttp import web
from pydantic import TypeAdapter

from demask import Options
from demask_common.checks import SPECS
from demask_common.release import RELEASE
from demask_router.http.bodies import Body, Fields, Json
from demask_router.http.errors import ErrorBody

SCHEMAS = "#/components/schemas/"


class Endpoint(NamedTuple):
    method: str
    path: str  # in aiohttp's form
    handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    summary: str
    reply: Any = Json  # its type
    body: type[Body] | None = None
    streams: bool = False

    @property
    def public_path(self) -> str:
        """A variable may have a pattern, as in {name:.+}, which says nothing to a caller."""
        return re.sub(r":[^}]*}", "}", self.path)


def openapi_document(endpoints: Sequence[Endpoint]) -> Json:
    kinds = [ErrorBody, *(kind for each in endpoints for kind in (each.reply, each.body) if kind)]
    schema_of, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template=SCHEMAS + "{model}",
    )
    schemas = definitions["$defs"]
    _add_passed_on_fields(schemas, Fields)

    def as_json(kind: Any) -> Json:
        return {"application/json": {"schema": schema_of[kind, "validation"]}}

    paths: Json = {}
    for endpoint in endpoints:
        content = as_json(endpoint.reply)
        if endpoint.streams:
            content["text/event-stream"] = {"schema": {"type": "string"}}
        operation: Json = {
            "summary": endpoint.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", endpoint.public_path)
            ],
            "responses": {
                "200": {"description": "The reply", "content": content},
                "default": {"description": "An error", "content": as_json(ErrorBody)},
            },
        }
        if endpoint.body:
            operation["requestBody"] = {"required": True, "content": as_json(endpoint.body)}
        paths[endpoint.public_path] = {endpoint.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "demask", "version": RELEASE},
        "paths": paths,
        "security": [{}, {"key": []}],  # A router needs a key only if it was given some.
        "components": {
            "schemas": schemas,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _add_passed_on_fields(schemas: Json, kind: type[Fields]) -> None:
    """Does so for the class and all below it. Those fields are declared elsewhere."""
    if kind.__name__ in schemas:
        properties = schemas[kind.__name__]["properties"]
        for name in sorted(set(kind.passed_on) - properties.keys()):
            properties[name] = TypeAdapter(Options.__annotations__.get(name, Any)).json_schema()
            if name in SPECS:
                properties[name]["description"] = SPECS[name].help
    for subclass in kind.__subclasses__():
        _add_passed_on_fields(schemas, subclass)

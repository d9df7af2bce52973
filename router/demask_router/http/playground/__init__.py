"""The playground: a page's files, and what it must know of the models to offer their settings.

The page does all else through the public HTTP API.
"""

from dataclasses import asdict, fields
from pathlib import Path

from aiohttp import web
from google.protobuf.json_format import MessageToDict

from demask_common.options import spec_of
from demask_common.settings import Settings
from demask_router.call import Deadline
from demask_router.router import Router

STATIC = Path(__file__).with_name("static")
CONTENT_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
HEADERS = {
    # The browser itself then refuses inline code, and anything from another origin.
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
SETTINGS = {
    declared.name: {
        "type": type(declared.default).__name__,
        "default": declared.default,
        **asdict(spec_of(declared)),
    }
    for declared in fields(Settings)
}
MODEL_WAIT_SECONDS = 2  # The page asks again by itself, and says meanwhile why it waits.


class Playground:
    def __init__(self, router: Router) -> None:
        self._router = router
        self.files = {  # by the path of their URL
            "/" if file.name == "index.html" else f"/playground/{file.name}": file
            for file in STATIC.iterdir()
            if file.suffix in CONTENT_TYPES
        }
        self._contents = {path: file.read_bytes() for path, file in self.files.items()}

    def routes(self) -> list[web.RouteDef]:
        files = [web.get(path, self._file) for path in self.files]
        return [*files, web.get("/playground/models", self._models)]

    async def _file(self, request: web.Request) -> web.Response:
        kind = CONTENT_TYPES[self.files[request.path].suffix]
        body = self._contents[request.path]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=HEADERS)

    async def _models(self, request: web.Request) -> web.Response:
        await self._router.model("", Deadline(MODEL_WAIT_SECONDS))
        models = [
            MessageToDict(
                info, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
            )
            for info in self._router.pool.catalog.listing()
        ]
        return web.json_response({"models": models, "settings": SETTINGS})

"""What the server and the routes note on a request, for each other."""

from aiohttp import web

from demask_router.call import Caller

# The server sets this before the handler runs, and returns it in the `x-request-id` header.
REQUEST_ID = web.RequestKey("request_id", str)
# The server sets this once the key has passed.
CALLER = web.RequestKey("caller", Caller)
# A route sets this once the router has taken the call over, and so counts and logs it itself.
RECORDED = web.RequestKey("recorded", bool)

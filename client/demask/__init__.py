"""The Python client of demask. It needs only gRPC's own libraries."""

from demask.async_client import AsyncClient
from demask.channels import Tls
from demask.client import Client
from demask.errors import DemaskError, Reason
from demask.infilling import Hole, Infilled
from demask.replies import Event, Reply, Tail
from demask.requests import Options, Prompt
from demask.scoring import Score
from demask.tools import ToolCall

__all__ = [
    "AsyncClient",
    "Client",
    "DemaskError",
    "Event",
    "Hole",
    "Infilled",
    "Options",
    "Prompt",
    "Reason",
    "Reply",
    "Score",
    "Tail",
    "Tls",
    "ToolCall",
]

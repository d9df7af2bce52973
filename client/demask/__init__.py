"""The Python client of demask. It needs only gRPC's own libraries."""

from demask.admin import Admin, Reach, WeightsUpdate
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
    "Admin",
    "AsyncClient",
    "Client",
    "DemaskError",
    "Event",
    "Hole",
    "Infilled",
    "Options",
    "Prompt",
    "Reach",
    "Reason",
    "Reply",
    "Score",
    "Tail",
    "Tls",
    "ToolCall",
    "WeightsUpdate",
]

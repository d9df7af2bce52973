"""Which of a router's models a client command asks for."""

from dataclasses import dataclass

import click
import grpc

from demask import Client, DemaskError, Reason
from demask.v1 import inference_pb2 as pb
from demask_launcher.flags import KNOWN_VARIABLES, Flag

PROBE_SECONDS = 60  # above a router's default wait for its first shard

# DEMASK_MODEL is a server's checkpoint, and is often set where client commands run too.
VARIABLE = "DEMASK_CLIENT_MODEL"
KNOWN_VARIABLES.add(VARIABLE)
model_flag = click.option(
    "--model",
    cls=Flag,
    envvar=VARIABLE,
    help=f"Which of the router's models answers. Its variable is {VARIABLE}.",
)


@dataclass(frozen=True)
class ServedModel:
    name: str
    info: pb.ModelInfo
    router_chooses: bool  # An older router ignores the name, and answers with its only model.


def find_model(
    client: Client, name: str | None, timeout: float | None = PROBE_SECONDS
) -> ServedModel:
    """Without a name, it finds the router's default."""
    info = client.model_info(timeout=timeout, model=name)
    router_chooses = knows_models(client.shards(timeout=timeout))
    if name and name != info.name and not router_chooses:
        raise not_served(name, info.name)
    return ServedModel(name or info.name, info, router_chooses)


def knows_models(shards: list[pb.ShardInfo]) -> bool:
    """Routers began to name their shards' models, to choose one and to give reasons together."""
    return any(shard.model for shard in shards)


def not_served(name: object, served: str) -> DemaskError:
    message = f"the model {name!r:.200} is not served; this router has only {served!r}"
    return DemaskError(grpc.StatusCode.NOT_FOUND, message, Reason.MODEL_NOT_FOUND, "model")

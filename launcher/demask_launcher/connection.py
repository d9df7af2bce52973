from dataclasses import dataclass

from demask import AsyncClient, Client, Tls
from demask.channels import DEFAULT_ADDRESS
from demask_common.options import option


@dataclass(frozen=True, kw_only=True)
class Connection:
    """How a command reaches a server."""

    address: str = option(DEFAULT_ADDRESS, "The server's HOST:PORT.")
    api_key: str | None = option(
        None, "The API key. DEMASK_API_KEY keeps it out of the process list.", secret=True
    )
    tls: bool = option(False, "Use TLS, which the next three flags imply.")
    tls_ca: str | None = option(None, "The PEM authority that signed the server's certificate.")
    client_cert: str | None = option(None, "The PEM certificate to show, for mutual TLS.")
    client_key: str | None = option(None, "That certificate's PEM private key.")

    def tls_settings(self) -> Tls | None:
        files = (self.tls_ca, self.client_cert, self.client_key)
        return Tls(*files) if self.tls or any(files) else None

    def client(self) -> Client:
        return Client(self.address, api_key=self.api_key, tls=self.tls_settings())

    def async_client(self) -> AsyncClient:
        return AsyncClient(self.address, api_key=self.api_key, tls=self.tls_settings())

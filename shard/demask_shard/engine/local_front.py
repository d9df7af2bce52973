"""A front in the engine's own process, for tests and benchmarks."""

from demask_shard.scheduling.messages import Cancel, Report, Request, Update


class LocalFront:
    def __init__(self) -> None:
        self.inbox: list[Request | Cancel] = []  # what the engine will receive next
        self._updates: list[Update] = []

    def receive(self, wait: bool) -> list[Request | Cancel]:
        """It never waits, since no one else could fill the inbox."""
        messages, self.inbox = self.inbox, []
        return messages

    def send(self, report: Report) -> None:
        self._updates += report.updates

    def take_updates(self) -> list[Update]:
        updates, self._updates = self._updates, []
        return updates

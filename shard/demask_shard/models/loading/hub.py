"""Checkpoints on the Hugging Face hub, and their files in its local cache.

huggingface_hub is imported only where it is used: that is slow, and most starts do not need it.
"""

import asyncio
import fcntl
import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from demask_common.errors import StartupError
from demask_common.logs import logs_as_json

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 5.0


def is_hub_id(model: str) -> bool:
    """A local path of the same name comes first."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model)) and not Path(model).exists()


def resolve_revision(model: str | None, revision: str | None) -> str | None:
    """The commit that a branch or tag names now, or None if the model is not on the hub.

    Every process that is given this commit loads the same files, however the branch moves.
    """
    if model is None or not is_hub_id(model):
        if revision is not None:
            raise StartupError(
                f"--revision applies only to a hub id, which {model or 'the demo model'} is not"
            )
        return None
    # A snapshot's folder is named after its commit.
    commit = download(model, revision, []).name
    log.info("%s at revision %s is commit %s", model, revision or "main", commit)
    return commit


async def resolve_revision_async(model: str | None, revision: str | None) -> str | None:
    """Uses a daemon thread, so that a silent hub cannot delay the process's exit."""
    commit: Future[str | None] = Future()
    commit.set_running_or_notify_cancel()

    def resolve() -> None:
        try:
            commit.set_result(resolve_revision(model, revision))
        except Exception as error:
            commit.set_exception(error)

    threading.Thread(target=resolve, daemon=True).start()
    return await asyncio.wrap_future(commit)


def download(
    hub_id: str, revision: str | None, names: list[str], show_progress: bool = False
) -> Path:
    """Fetches config.json and those of the named files that exist, and returns their folder."""
    from huggingface_hub import snapshot_download

    remove_partial_files(hub_id)
    patterns = ["config.json", *names]
    # A JSON log cannot hold the progress bars of the hub's client, so it gets lines instead.
    progress = _logging_progress(hub_id) if show_progress and logs_as_json() else nullcontext()
    try:
        with _tidy_output(show_progress), progress:
            return Path(snapshot_download(hub_id, revision=revision, allow_patterns=patterns))
    except Exception as error:
        # The hub's client raises its own errors, its HTTP library's and OSError.
        wanted = f"{hub_id} at revision {revision}" if revision else hub_id
        refuse_if_offline(wanted)
        cause = " ".join(str(error).split()) or type(error).__name__
        raise StartupError(
            f"there is no folder {hub_id}, and fetching {wanted} from the hub failed: {cause}"
        ) from None


@contextmanager
def _tidy_output(show_progress: bool) -> Iterator[None]:
    """Keeps the hub's client from writing lines of its own into a JSON log."""
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    if logs_as_json():
        hub_log = logging.getLogger("huggingface_hub")
        hub_log.handlers.clear()
        hub_log.propagate = True
    if are_progress_bars_disabled() or (show_progress and not logs_as_json()):
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextmanager
def _logging_progress(hub_id: str) -> Iterator[None]:
    """It measures the cache, so it also tells of files that another rank or shard is fetching."""
    is_done = threading.Event()

    def report() -> None:
        while not is_done.wait(PROGRESS_SECONDS):
            with suppress(OSError):  # A finished file has just been renamed.
                size = sum(blob.stat().st_size for blob in _cache_of(hub_id).glob("blobs/*"))
                log.info("downloading %s: %.2f GiB in the cache", hub_id, size / 2**30)

    threading.Thread(target=report, daemon=True).start()
    try:
        yield
    finally:
        is_done.set()


def _cache_of(hub_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser() / ("models--" + hub_id.replace("/", "--"))


def refuse_if_offline(wanted: str) -> None:
    """Explains why something that the cache lacks was not fetched."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE:
        raise StartupError(
            f"the hub's cache in {constants.HF_HUB_CACHE} lacks all or part of {wanted}, and "
            "offline mode is on: unset HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE to download it"
        ) from None


def remove_partial_files(model: str | None) -> None:
    """Removes what killed downloads of a model have left, which the hub's client never resumes.

    A download that is still running, in any process, holds its file's lock and is left alone.
    """
    if model is None or not is_hub_id(model):
        return
    cache = _cache_of(model)
    for partial in cache.glob("blobs/*.incomplete"):
        blob = partial.name.partition(".")[0]
        lock_path = cache.parent / ".locks" / cache.name / f"{blob}.lock"
        with suppress(OSError):  # The lock is held, or the cache is read-only.
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            with lock_path.open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                partial.unlink()
                log.info("removed the partial download %s", partial)

"""The models behind a router, and which of them a name stands for."""

import asyncio
import itertools
import logging
import time
from collections.abc import Mapping
from copy import deepcopy

import grpc

from demask.errors import DemaskError, Reason, invalid
from demask.v1 import inference_pb2, shard_pb2
from demask_common.checks import honours_cache_salt
from demask_router.model import Model
from demask_router.shard import Shard
from demask_router.structure.compiler import Compiler
from demask_router.tokenizer import ModelTokenizer

log = logging.getLogger(__name__)


class Catalog:
    """Where several models could answer, the longest-served one that has a ready shard does.

    So a rollout's new weights take over at one moment, and callers never see the two alternate.
    """

    def __init__(self, shards: Mapping[str, Shard], keep_seconds: float) -> None:
        self._shards = shards  # the pool's members, by address
        self._keep_seconds = keep_seconds  # for which a model outlives its last member
        self._models: list[Model] = []  # longest-served first
        self._left_at: dict[Model, float] = {}  # when a shard of the model last left the pool
        self._admitting = asyncio.Lock()

    def __contains__(self, model: Model) -> bool:
        return model in self._models

    def shards_of(self, model: Model) -> list[Shard]:
        return [shard for shard in self._shards.values() if shard.model is model]

    def is_ready(self, model: Model) -> bool:
        return any(shard.ready and shard.model is model for shard in self._shards.values())

    def is_outdated(self, model: Model) -> bool:
        """Whether a shard of one of its names reports a later update of the weights."""
        own_number = max((shard.update_number for shard in self.shards_of(model)), default=0)
        for shard in self._shards.values():
            names = shard.model.names if shard.model else {shard.name}
            if shard.update_number > own_number and not names.isdisjoint(model.names):
                return True
        return False

    def takes_new_calls(self, shard: Shard) -> bool:
        return shard.ready and not (shard.model and self.is_outdated(shard.model))

    def choose(self, name: str) -> Model | None:
        """The model for a call, whose `name` may be empty.

        Returns None if no shard of such a model has been admitted yet, so that the call can wait.
        """
        self._forget_departed()
        candidates = [model for model in self._models if not self.is_outdated(model)]
        if name:
            full_name = self.full_name(name)
            candidates = [model for model in candidates if full_name in model.names]
        for model in candidates:
            # Calls wait for a pause or a sleep to end, rather than go to another model.
            if any(shard.is_up for shard in self.shards_of(model)):
                return model
        return candidates[0] if candidates else None

    def full_name(self, name: str) -> str:
        """A caller may leave out a name's owner. Raises if the name is not served."""
        known = {each for model in self._models for each in model.names}
        # A shard that is being admitted has a name already.
        known |= {shard.name for shard in self._shards.values() if shard.name}
        if name in known or not known:
            return name
        matches = sorted(each for each in known if each.rpartition("/")[2] == name)
        if len(matches) > 1:
            raise invalid(f"model {name!r} could be any of {', '.join(matches)}", "model")
        if not matches:
            served = ", ".join(map(repr, sorted(known)))
            raise DemaskError(
                grpc.StatusCode.NOT_FOUND,
                f"model {name!r:.80} is not served here; these are: {served:.400}",
                Reason.MODEL_NOT_FOUND,
                "model",
            )
        return matches[0]

    def name_of(self, model: Model, asked_for: str) -> str:
        """The name under which the model answers a call."""
        return self.full_name(asked_for) if asked_for else model.info.name

    def listing(self) -> list[inference_pb2.ModelInfo]:
        """One description for each name that has a shard which is up, or for all if none has."""
        up = [shard for shard in self._shards.values() if shard.is_up]
        shown = up or self._shards.values()
        infos: dict[str, inference_pb2.ModelInfo] = {}
        for model in itertools.filterfalse(self.is_outdated, self._models):
            names = [shard.name for shard in shown if shard.model is model]
            for name in sorted(names, key=lambda name: name != model.info.name):
                if name not in infos:
                    infos[name] = deepcopy(model.info)
                    infos[name].name = name
        return list(infos.values())

    async def admit(self, shard: Shard, description: shard_pb2.DescribeResponse) -> None:
        """Finds the model of a shard that has just described itself, or adds it."""
        served_since = time.monotonic()
        if shard.is_founder:
            # Their ages tell a router that starts later what the others have served longest.
            served_since -= description.ready_seconds
        previous, shard.model = shard.model, None
        if previous and description.update_number:
            served_since = previous.served_since  # An update does not change the default model.
        shard.set_info(description.model)
        shard.update_number = description.update_number
        shard.release = description.release
        shard.is_prefill = description.is_prefill
        shard.packs_weights = description.packs_weights
        shard.page_layout = dict(description.page_layout)
        try:
            model = self._find(description) or await self._add(shard, description, served_since)
            model.names.add(shard.name)
            model.served_since = min(model.served_since, served_since)
            self._models.sort(key=lambda each: each.served_since)
            shard.model = model
            shard.joined = time.monotonic()
        finally:
            if previous in self._models and not self.shards_of(previous):
                self._forget(previous)  # Its last shard has been replaced, so it will not return.

    def note_departure(self, shard: Shard) -> None:
        if shard.model:
            self._left_at[shard.model] = time.monotonic()
            self.refresh(shard.model)

    def refresh(self, model: Model) -> None:
        """Brings the model's limits and defaults up to date with its ready shards."""
        newest_first = sorted(self.shards_of(model), key=lambda shard: -shard.joined)
        ready = [shard for shard in newest_first if shard.ready]
        decoding = [shard for shard in ready if not shard.is_prefill]
        infos = [shard.info for shard in decoding or ready]
        if infos:
            model.info = _describe_fleet(infos)
        self._release_taken_names()

    def _release_taken_names(self) -> None:
        """A name outlives the shards that gave it only until shards of other weights take it.

        A model without a ready shard keeps its names, by which its shards find it again.
        """
        ready = list(filter(self.takes_new_calls, self._shards.values()))
        names_in_use = {shard.name for shard in ready}
        for model in self._models:
            if own_names := {shard.name for shard in ready if shard.model is model}:
                unclaimed_names = model.names - names_in_use
                model.names = own_names | unclaimed_names

    def _find(self, description: shard_pb2.DescribeResponse) -> Model | None:
        return next((model for model in self._models if model.takes(description)), None)

    async def _add(
        self, shard: Shard, description: shard_pb2.DescribeResponse, served_since: float
    ) -> Model:
        async with self._admitting:
            if model := self._find(description):  # Another shard brought it meanwhile.
                return model
            tokenizer, compiler = await self._text_tools(shard, description)
            model = Model(
                info=description.model,
                fingerprint=description.fingerprint,
                base_fingerprint=description.base_fingerprint,
                tokenizer=tokenizer,
                compiler=compiler,
                names={shard.name},
                has_served_name=description.has_served_name,
                served_since=served_since,
            )
            log.info("serving %s (fingerprint %.8s)", shard.name, model.fingerprint)
            shares_its_name = any(shard.name in other.names for other in self._models)
            if shares_its_name and not any(each.update_number for each in self._shards.values()):
                log.warning(
                    "shards named %s differ in weights, config or tokenizer. Those served longest "
                    "answer while any is ready; --served-model-name would let callers choose",
                    shard.name,
                )
            self._models.append(model)
            return model

    async def _text_tools(
        self, shard: Shard, description: shard_pb2.DescribeResponse
    ) -> tuple[ModelTokenizer | None, Compiler]:
        """An update keeps those of the weights before it, since new ones would take seconds."""
        for model in self._models:
            if description.update_number and model.base_fingerprint == description.base_fingerprint:
                return model.tokenizer, model.compiler
        files = await shard.tokenizer_files()
        tokenizer = None
        if files:
            tokenizer = await asyncio.to_thread(ModelTokenizer, files, description.model)
        return tokenizer, Compiler(files.get("tokenizer.json", b""), description.model)

    def _forget_departed(self) -> None:
        for model, left_at in list(self._left_at.items()):
            if time.monotonic() - left_at > self._keep_seconds:
                del self._left_at[model]
                if model in self._models and not self.shards_of(model):
                    self._forget(model)

    def _forget(self, model: Model) -> None:
        self._models.remove(model)
        log.info("no longer serving %s (fingerprint %.8s)", model.info.name, model.fingerprint)


def _describe_fleet(newest_first: list[inference_pb2.ModelInfo]) -> inference_pb2.ModelInfo:
    """Makes one description out of those of a model's ready shards.

    Defaults come from the native shard that joined last, so a rollout's new defaults take effect.
    """
    # Only the native engine has no fixed settings, and `min` returns the first of equals.
    fleet = deepcopy(min(newest_first, key=lambda info: len(info.fixed_settings)))
    # A request may move to any shard, so it must fit all of them.
    fleet.context_length = min(info.context_length for info in newest_first)
    # One able shard is enough for these, because a request goes only to shards that honour it.
    fleet.has_priority = any(info.has_priority for info in newest_first)
    fleet.has_cache_salt = any(honours_cache_salt(info) for info in newest_first)
    fleet.has_grammar = any(info.has_grammar for info in newest_first)
    fleet.has_sampling = any(info.has_sampling for info in newest_first)
    fleet.has_infill = any(info.has_infill for info in newest_first)
    fleet.has_tail = any(info.has_tail for info in newest_first)
    fleet.score_methods[:] = sorted({each for info in newest_first for each in info.score_methods})
    return fleet

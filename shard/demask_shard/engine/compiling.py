"""Compiles requests' grammars in other threads, so that no step waits for one."""

from concurrent import futures

from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_shard.decoding.matcher import Matcher
from demask_shard.decoding.traits import Traits
from demask_shard.scheduling.messages import Request

THREADS = 4
LONGEST_WAIT = 0.005  # Seconds. An idle engine looks for new messages this often.


class Compiling:
    """The requests that cannot be scheduled yet, because their matchers are being made."""

    def __init__(self, tokenizer: GrammarTokenizer | None, traits: Traits) -> None:
        self._tokenizer = tokenizer
        self._traits = traits
        self._threads = futures.ThreadPoolExecutor(THREADS, "grammar")
        self._pending: dict[int, tuple[Request, futures.Future[Matcher]]] = {}  # by key

    def __len__(self) -> int:
        return len(self._pending)

    def add(self, request: Request) -> None:
        assert self._tokenizer, "a shard without a tokenizer for grammars refuses them"
        matcher = self._threads.submit(
            Matcher,
            self._tokenizer,
            request.grammar,
            stop_ids=request.stop_ids,
            mask_id=self._traits.mask_id,
            barred_ids=self._traits.indel_ids,
            answer=request.prompt[len(request.prompt) - request.answer_tokens :],
        )
        self._pending[request.key] = (request, matcher)

    def cancel(self, key: int) -> None:
        if key in self._pending:
            _, matcher = self._pending.pop(key)
            matcher.cancel()

    def take_finished(self) -> list[tuple[Request, Matcher]]:
        finished = [(request, made) for request, made in self._pending.values() if made.done()]
        for request, _ in finished:
            del self._pending[request.key]
        return [(request, made.result()) for request, made in finished]

    def wait_briefly(self) -> None:
        """Returns at once if nothing is pending."""
        matchers = [matcher for _, matcher in self._pending.values()]
        futures.wait(matchers, LONGEST_WAIT, futures.FIRST_COMPLETED)

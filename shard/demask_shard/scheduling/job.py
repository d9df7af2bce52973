"""One request's claim on the engine: its place in the order, and its pages."""

from array import array

from demask_shard.decoding.loops.loop import Loop
from demask_shard.scheduling.messages import Request
from demask_shard.scheduling.page_pool import PagePool
from demask_shard.scheduling.prefixes import PageKey, Prefix
from demask_shard.scheduling.progress import Progress
from demask_shard.scheduling.window import Window
from demask_shard.step.pages import PAGE_SIZE, pages_for


class Job:
    def __init__(self, request: Request, loop: Loop, arrival: int, prefix_cache: bool) -> None:
        """`arrival` counts up from request to request."""
        self.request = request
        self.loop = loop
        self.progress = Progress(request, loop)
        # The scheduler that takes it sets these. Only sliding layers need a window.
        self.group = 0
        self.window: Window | None = None
        self.arrival = arrival
        self.precedence = (request.priority, arrival)  # Lower goes first, and is preempted last.
        self.preemptible = loop.exact_cache
        self.is_running = False
        self.loan = request.loan  # While it has one, it waits for those pages and reads nothing.
        # An abandoned job was cancelled or has failed, so its last step is not reported.
        self.is_abandoned = False

        # TokenBudget keeps these three.
        self.steps_left_out = 0  # how many full steps in a row it has missed
        self.last_turn = 0  # when it was last let into a full step
        self.steps_to_rest = 0  # how many steps must pass before its next prefill chunk

        self._table = loop.table
        self._prefix: Prefix | None = None
        loop.restart_prefill()
        if prefix_cache and loop.exact_cache:
            self._prefix = Prefix(loop.canvas, loop.visibility, request.cache_salt)
            # Hash now, while the GPU is busy, rather than between two steps.
            self._prefix.hash_up_to(loop.prefill_end)

    @property
    def prefilling(self) -> bool:
        return self.loop.cached < self.loop.prefill_end

    @property
    def pages(self) -> list[int]:
        return [*self._table.pages, *self._table.scratch]

    @property
    def cached_pages(self) -> int:
        return self.loop.cached // PAGE_SIZE

    @property
    def pages_lacking(self) -> int:
        """How many more pages its next step needs."""
        return pages_for(self.loop.positions_needed) - len(self._table.pages)

    def free_pages_to_start(self, pool: PagePool) -> int:
        """How many free pages `start` would use up."""
        held_by_others = sum(pool.holders(page) > 0 for page in self.find_prefix(pool))
        return self.pages_lacking + self.loop.scratch_pages - held_by_others

    def start(self, pool: PagePool) -> None:
        """Takes the pages for the tokens that it has, and for its next step."""
        self.is_running = True
        self.reuse_prefix(pool)
        self.grow(pool)
        self._table.scratch.extend(pool.take(self.loop.scratch_pages))
        self.progress.on_start()

    def grow(self, pool: PagePool) -> None:
        self._table.pages.extend(pool.take(self.pages_lacking))

    def preempt(self, pool: PagePool) -> None:
        """Gives its pages back and keeps its tokens.

        Its KV stays in the prefix cache for as long as it can.
        """
        self.publish_prefix(pool)
        self.release(pool)
        self.loop.restart_prefill()
        self.progress.stats.preemptions += 1

    def release(self, pool: PagePool) -> None:
        self.is_running = False
        for pages in (self._table.pages, self._table.scratch):
            pool.release(pages)
            del pages[:]
        if self.window:
            self.window.release()
        if self._prefix:
            self._prefix.published = 0

    def reuse_prefix(self, pool: PagePool) -> None:
        """Skips as much of its prefill as others have published.

        It frees the pages that it had for that.
        """
        shared = self.find_prefix(pool)
        if not (shared and self._prefix):
            return
        first = self._prefix.whole_pages(self.loop.cached)
        replaced = slice(first, first + len(shared))
        pool.add_holder(shared)
        pool.release(self._table.pages[replaced])
        self._table.pages[replaced] = array("i", shared)
        if self.window:
            self.window.reuse(self._prefix.keys, replaced.stop)

        cached = replaced.stop * PAGE_SIZE
        # Pages found after a preemption are mostly its own, so they do not count as cached.
        if not self.progress.stats.preemptions:
            self.progress.stats.cached_tokens += cached - self.loop.cached
        self.loop.mark_cached(cached)

    def publish_prefix(self, pool: PagePool) -> None:
        """Its last step must have given finite summaries, which show that its KV holds no NaN."""
        if not self._prefix:
            return
        first = self._prefix.published
        self._prefix.publish(pool, self._table.pages, self.loop.cached)
        if self.window:
            self.window.publish(self._prefix.keys, range(first, self._prefix.published))

    def prefix_keys(self) -> list[PageKey]:
        """Names the pages of its prefill that can be shared."""
        if not self._prefix:
            return []
        return self._prefix.keys[: self._prefix.hash_up_to(self.loop.prefill_end)]

    def next_prefix_key(self, pool: PagePool) -> PageKey | None:
        """Names the first pages that it must compute itself, if others could share them."""
        if not self._prefix:
            return None
        page = self._prefix.whole_pages(self.loop.cached) + len(self.find_prefix(pool))
        return self._prefix.key_of(page, self.loop.prefill_end)

    def find_prefix(self, pool: PagePool) -> list[int]:
        """The published pages with which its prefill could go on."""
        if not self._prefix:
            return []
        pages = self._prefix.find(pool, self.loop.cached, self.loop.prefill_end)
        if not (pages and self.window):
            return pages
        first = self._prefix.whole_pages(self.loop.cached)
        end = self.window.longest_prefix(self._prefix.keys, first + len(pages))
        return pages[: max(0, end - first)]

"""Internal: gathering the requests of any number of threads into batches.

There is no thread in the background. Of the threads that are waiting for a request, one leads: it runs steps for all
until its own wait is over, and then another takes over. A request whose reader has paused gets one more step, and then
stands aside until the reader is back.
"""

import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle import DType
from treadle.models.decoder import Decoder
from treadle.models.pages import Prefix
from treadle.models.runners import NeedsPlainCacheError, PagedRunner, PlainRunner, Runner, is_ruined, weights_device
from treadle.models.sampling import Logits

CHUNK = 256
"""A prompt goes in at most this many tokens at a time: enough to amortise reading the weights, with bounded scratch."""
SHARED_CHUNK = 64
"""While some replies are streaming, about this many tokens of prompts are run between two of their tokens."""

_tickets = itertools.count()
"""A clock that orders the requests' arrivals and turns."""


class Request(ABC):
    """A sequence that needs the logits after its last token, and may then grow by a token."""

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = tokens
        self.arrival = self.last_fed = next(_tickets)
        self.is_streamed = False
        """Whether its reader wants each token as it comes."""
        self.is_done = False
        self.error: Exception | None = None
        self.has_reader = False
        """Whether a thread is in `Scheduler.serve` for it."""
        self.logits: Logits | None = None
        """The logits that a step has computed and `accept` has not yet been given."""
        self.is_accepting = False
        """Whether a thread is in `accept`."""
        self.runs_alone = False
        """Whether its last batch failed. Running each request of that batch alone finds the cause."""

    @abstractmethod
    def accept(self, logits: Logits) -> None:
        """Appends a token, or sets `is_done`. The leader may call it, on behalf of a reader who is waiting."""

    @property
    def is_ready(self) -> bool:
        """Whether its reader need not wait."""
        return self.is_done

    @property
    def needs_step(self) -> bool:
        return self.logits is None and not self.is_accepting and not self.is_done

    def fail(self, error: Exception) -> None:
        self.error = error
        self.is_done = True


class Scheduler:
    """Decides what a decoder runs next. Requests are admitted in the order of their arrival, while they fit."""

    def __init__(self, decoder: Decoder, context: int, dtype: DType, pages: int) -> None:
        self._decoder, self._context, self._dtype, self._pages = decoder, context, dtype, pages
        self.runner: Runner = PagedRunner(decoder, context, dtype, pages)
        self.steps = self.tokens_run = 0
        self._fed = 0
        """The tokens of prompts that have gone in since the last batch."""
        self._running = threading.RLock()
        """Guards all of the above."""

        self._changed = threading.Condition()
        """Guards the two below, and the requests' `logits`. It is never held while the decoder or a sampler runs."""
        self._requests: weakref.WeakSet[Request] = weakref.WeakSet()
        self._leader: int | None = None

    def clear(self) -> None:
        with self._running:
            self.runner.clear()

    def cancel(self, request: Request) -> None:
        with self._changed:
            request.is_done, request.logits = True, None
            self._requests.discard(request)
            self._changed.notify_all()

    def serve(self, requests: Sequence[Request]) -> None:
        """Returns once all of `requests` are ready."""
        thread = threading.get_ident()
        is_nested = self._leader == thread  # A sampler may itself use the model.
        try:
            with self._changed:
                for request in requests:
                    request.has_reader = True
                    self._requests.add(request)
            for request in requests:
                self._offer(request)
            with self._changed:
                self._changed.wait_for(lambda: self._leader in (None, thread) or _are_ready(requests))
                if _are_ready(requests):
                    return
                self._leader = thread
            while not _are_ready(requests):
                self._step()
        finally:
            with self._changed:
                if self._leader == thread and not is_nested:
                    self._leader = None
                for request in requests:
                    request.has_reader = False
                    # A request that is not ready has a reader who was interrupted, so nobody should work on for it.
                    if request.is_done or not request.is_ready:
                        self._requests.discard(request)
                self._changed.notify_all()

    def _offer(self, request: Request) -> None:
        """Gives `request` its logits, if it has some and its reader is waiting.

        Tokens are drawn only on demand, so that a sampler makes the same draws whatever else is running.
        """
        logits = None
        try:
            with self._changed:
                if request.logits is None or not request.has_reader or request.is_ready:
                    return
                logits, request.logits, request.is_accepting = request.logits, None, True
            request.accept(logits)
        except Exception as error:
            request.fail(error)
        finally:
            if logits is not None:
                request.is_accepting = False

    def _step(self) -> None:
        with self._changed:
            waiting = [request for request in self._requests if request.needs_step]
        waiting.sort(key=lambda request: request.arrival)
        results = self._advance(waiting) if waiting else {}
        with self._changed:
            for request, logits in results.items():
                request.logits, request.runs_alone = logits, False
            requests = list(self._requests)
        for request in requests:  # Not only those with results: the last leader may have been interrupted here.
            self._offer(request)
        with self._changed:
            self._changed.notify_all()

    def _advance(self, waiting: list[Request]) -> dict[Request, Logits]:
        with self._running:
            if self.runner.device != weights_device(self._decoder):
                self.runner = PagedRunner(self._decoder, self._context, self._dtype, self._pages)
            try:
                prefixes = self.runner.admit([request.tokens for request in waiting])
                return self._run(dict(zip(waiting, prefixes)))
            except NeedsPlainCacheError:
                self.runner = PlainRunner(self._decoder, self._context, self._dtype)
                return {}

    def _run(self, admitted: dict[Request, Prefix]) -> dict[Request, Logits]:
        """Runs one program: a piece of a prompt, or a batch. Gives the logits of the requests that it completed."""
        prompts = [request for request, prefix in admitted.items() if prefix.missing > 1]
        rows = [request for request, prefix in admitted.items() if prefix.missing == 1]
        is_streaming = any(request.is_streamed for request in rows)
        feeds = bool(prompts) and not (is_streaming and self._fed >= SHARED_CHUNK)
        if feeds:
            chosen = [min(prompts, key=lambda request: request.last_fed)]
        else:
            suspects = [request for request in rows if request.runs_alone]
            chosen = [suspects[0]] if suspects else rows
        try:
            if feeds:
                return self._feed(chosen[0], admitted[chosen[0]], SHARED_CHUNK if is_streaming else CHUNK)
            return self._decode({request: admitted[request] for request in chosen})
        except NeedsPlainCacheError:
            raise
        except Exception as error:
            if len(chosen) == 1:
                chosen[0].fail(error)
            elif isinstance(error, IndexError | OverflowError | MemoryError):  # A bad token, or too many rows.
                for request in chosen:
                    request.runs_alone = True
            else:
                raise
            return {}

    def _feed(self, request: Request, prefix: Prefix, most: int) -> dict[Request, Logits]:
        count = min(prefix.missing, most)
        logits = self.runner.feed(prefix, count)
        self.steps, self.tokens_run = self.steps + 1, self.tokens_run + count
        self._fed += count
        request.last_fed = next(_tickets)
        return {request: logits} if count == prefix.missing or is_ruined(logits) else {}

    def _decode(self, rows: dict[Request, Prefix]) -> dict[Request, Logits]:
        logits = self.runner.decode(list(rows.values()))
        self.steps, self.tokens_run = self.steps + 1, self.tokens_run + len(rows)
        self._fed = 0
        return dict(zip(rows, logits))


def _are_ready(requests: Sequence[Request]) -> bool:
    return all(request.is_ready for request in requests)

"""The sampler whose replies come from vLLM servers."""

import threading
from collections import deque
from itertools import count
from queue import Empty, SimpleQueue

from transformers import PreTrainedModel

from rlvr_lightning.engine.samplers.base import Request, Sample, Sampler, SamplerSettings
from rlvr_lightning.engine.servers.pool import ServerPool

POLL_SECONDS = 0.005  # worlds that answer meanwhile wait for this


class VllmSampler(Sampler):
    """One round's requests. Each waits in a thread, which a server that hangs cannot keep the process alive through."""

    def __init__(self, model: PreTrainedModel, settings: SamplerSettings, pool: ServerPool) -> None:
        super().__init__(model, settings)
        self.pool = pool
        self._waiting: deque[tuple[int, Request]] = deque()
        self._sent: dict[int, Request] = {}
        self._outcomes: SimpleQueue[tuple[int, Sample | Exception]] = SimpleQueue()
        self._tickets = count()

    def submit(self, request: Request) -> int:
        ticket = next(self._tickets)
        self._waiting.append((ticket, request))
        return ticket

    def advance(self) -> dict[int, Sample]:
        while self._waiting and len(self._sent) < self.settings.max_rows:
            ticket, request = self._waiting.popleft()
            self._sent[ticket] = request
            threading.Thread(target=self._ask, args=(ticket, request), daemon=True).start()
        finished: dict[int, Sample] = {}
        while self._sent:
            try:
                ticket, outcome = self._outcomes.get(timeout=0 if finished else POLL_SECONDS)
            except Empty:
                break
            if isinstance(outcome, Exception):
                raise outcome
            self.computed += len(self._sent.pop(ticket).context) + len(outcome.ids) - 1  # it may have had some cached
            finished[ticket] = outcome
        return finished

    def update_weights(self) -> None:
        self.pool.publish(self.model, self.version)

    def _ask(self, ticket: int, request: Request) -> None:
        try:
            self._outcomes.put((ticket, self.pool.complete(request)))
        except Exception as error:
            self._outcomes.put((ticket, error))

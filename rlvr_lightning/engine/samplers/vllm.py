"""The sampler whose replies come from vLLM servers."""

from collections import deque
from concurrent.futures import Future
from itertools import count
from queue import Empty, SimpleQueue

from transformers import PreTrainedModel

from rlvr_lightning.engine.samplers.base import Request, Sample, Sampler, SamplerSettings
from rlvr_lightning.engine.servers.pool import ServerPool

POLL_SECONDS = 0.005  # worlds that answer meanwhile wait for this


class VllmSampler(Sampler):
    """One round's requests."""

    def __init__(self, model: PreTrainedModel, settings: SamplerSettings, pool: ServerPool) -> None:
        super().__init__(model, settings)
        self.pool = pool
        self._waiting: deque[tuple[int, Request]] = deque()
        self._sent: dict[Future[Sample], tuple[int, Request]] = {}
        self._done: SimpleQueue[Future[Sample]] = SimpleQueue()
        self._tickets = count()

    def submit(self, request: Request) -> int:
        ticket = next(self._tickets)
        self._waiting.append((ticket, request))
        return ticket

    def advance(self) -> dict[int, Sample]:
        while self._waiting and len(self._sent) < self.settings.max_rows:
            ticket, request = self._waiting.popleft()
            reply = self.pool.submit(request)
            self._sent[reply] = ticket, request
            reply.add_done_callback(self._done.put)
        finished: dict[int, Sample] = {}
        while self._sent:
            try:
                reply = self._done.get(timeout=0 if finished else POLL_SECONDS)
            except Empty:
                break
            ticket, request = self._sent.pop(reply)
            finished[ticket] = sample = reply.result()
            self.computed += len(request.context) + len(sample.ids) - 1  # it may have had some cached
        return finished

    def update_weights(self) -> None:
        self.pool.publish(self.model, self.version)

"""Holds what all requests of a server share: the model, the count that bounds the queue, and its health."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from mpkc.errors import DeadlineError, DeviceError, MpkcError
from mpkc.runtime.model import Model
from mpkc.server.errors import ApiError
from mpkc.server.metrics import Metrics
from mpkc.server.settings import MAX_CHOICES, Settings

log = logging.getLogger("mpkc")


class Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.tokenizer = model.tokenizer
        self.sampling_defaults = model.sampling_defaults
        self.metrics = Metrics(model)
        self._capacity = model.max_batch + settings.max_queue
        self._choices = 0
        self._failure: MpkcError | None = None

    def require_name(self, name: str | None) -> None:
        if name not in (None, "", self.settings.name):
            raise ApiError(
                404,
                f"the model '{name}' doesn't exist; this server has '{self.settings.name}'",
                "model",
                "model_not_found",
            )

    def require_health(self) -> None:
        if self._failure:
            raise ApiError(503, f"the model has failed, and the server must be restarted: {self._failure}")

    def note_failure(self, error: MpkcError) -> None:
        """The model resets itself after a deadline. A CUDA error or a lost rank lasts until the process ends."""
        if isinstance(error, DeviceError):
            log.error("a request failed: %s", error)
            if not isinstance(error, DeadlineError):
                self._failure = error

    @property
    def is_idle(self) -> bool:
        return not self._choices

    @contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        if choices > (limit := min(MAX_CHOICES, self._capacity)):
            raise ApiError(400, f"n times the number of prompts may be {limit}, and is {choices}", "n")
        if self._choices + choices > self._capacity:
            self.metrics.rejected.inc()
            raise ApiError(429, "the server's queue is full; try again later", code="queue_full")
        self._choices += choices
        try:
            yield
        finally:
            self._choices -= choices

"""A loopback provider with a rate limit and an outage, for a test and for the benchmarks."""

import json
import threading
import time
from collections import Counter, deque

from tests.helpers import openai_reply


class Provider:
    """Allows `limit` requests in any second, and is down once it has answered `down_after`."""

    def __init__(self, limit, down_after, outage, retry_after=None):
        self.limit, self.down_after, self.outage = limit, down_after, outage
        self.headers = [("Retry-After", str(retry_after))] if retry_after else []
        self.statuses, self.answered = Counter(), Counter()
        self._recent, self._back_at, self._lock = deque(), None, threading.Lock()

    def __call__(self, _, body):
        with self._lock:
            status = self._status(time.monotonic())
            self.statuses[status] += 1
            if status == 200:
                self.answered[json.loads(body)["messages"][0]["content"]] += 1
        if status != 200:
            return status, b'{"error": {"message": "Not now."}}', *self.headers
        usage = {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}
        return 200, json.dumps(json.loads(openai_reply("Done.")[1]) | {"usage": usage}).encode()

    def _status(self, now):
        if self._back_at is None and self.statuses[200] >= self.down_after:
            self._back_at = now + self.outage
        if self._back_at and now < self._back_at:
            return 503
        while self._recent and self._recent[0] <= now - 1:
            self._recent.popleft()
        if len(self._recent) >= self.limit:
            return 429
        self._recent.append(now)
        return 200

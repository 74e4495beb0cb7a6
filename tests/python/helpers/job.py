"""Producers and consumers of one endpoint in this process, with threads to run their calls on."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from support import PATIENCE, consumer_on, producer_on

# For tests in which something outlasts `timeout`, and how long that then takes.
IMPATIENT = {"timeout": 1, "accept_timeout": 60}
SLOW = 2.5


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


class Job(ExitStack):
    def __init__(self, endpoint, ranks=1, **settings):
        """The settings are those of every end."""
        super().__init__()
        self._endpoint, self._settings = endpoint, settings
        self.start = self.enter_context(ThreadPoolExecutor(8)).submit
        self.ranks = [
            self.enter_context(producer_on(endpoint, rank=rank, world_size=ranks, **settings))
            for rank in range(ranks)
        ]
        self.producer = self.ranks[0]

    def consumer(self, name, **settings):
        made = consumer_on(self._endpoint, name=name, **self._settings | settings)
        self.enter_context(made)
        wait_until(lambda: name in self.status())
        return made

    def replica(self, name, ranks=2):
        place = {"replica": name, "world_size": ranks}
        return [self.consumer(f"{name}-{rank}", rank=rank, **place) for rank in range(ranks)]

    def status(self):
        return {each.name: each for each in self.producer.status()}

    def ids(self, *names):
        """With no names, those of all consumers."""
        return [each.id for name, each in self.status().items() if name in names or not names]

    def invite_all(self, listing):
        self.producer.invite(self.ids())

    def publish(self, shares, **options):
        """Starts every rank with its share of the weights, and gives their futures."""
        pairs = zip(self.ranks, shares, strict=True)
        return [self.start(rank.publish, share, **options) for rank, share in pairs]


def results(futures):
    return [future.result(PATIENCE) for future in futures]


def shares_of(weights, ranks):
    """Each rank has some of the tensors."""
    return [dict(list(weights.items())[rank::ranks]) for rank in range(ranks)]

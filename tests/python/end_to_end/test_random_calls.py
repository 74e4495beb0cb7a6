"""Random right and wrong calls, with one rule: a claimed version means the trainer's bytes.

TEST_SEQUENCES says how many to run, and TEST_SEED the first job's seed. A job is one trainer and
two workers, which are kept for some sequences since opening them takes longer than a sequence.
"""

import logging
import os
import threading
import uuid
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

import weightsync
from random_trainer import RandomTrainer
from random_worker import RandomWorker

SEQUENCES = int(os.environ.get("TEST_SEQUENCES", "300"))
FIRST_SEED = int(os.environ.get("TEST_SEED", "1"))
SEQUENCES_IN_A_JOB = 50
MODES = [("in-place", "atomic"), ("in-place", "in-place"), ("atomic", "atomic")]


class Job:
    def __init__(self, seed):
        self._seed, self._random = seed, Random(seed)
        self._lines = deque(maxlen=80)
        endpoint = f"test-{uuid.uuid4().hex[:16]}"
        modes = MODES[seed % len(MODES)]
        self.trainer = RandomTrainer(endpoint, Random(f"{seed}"), self._log("trainer"), len(modes))
        self.workers = [
            RandomWorker(endpoint, Random(f"{seed} {i}"), self._log(f"{mode} worker {i}"), mode)
            for i, mode in enumerate(modes)
        ]
        self._threads = ThreadPoolExecutor(len(modes))

    def _log(self, who):
        return lambda text: self._lines.append(f"{who}: {text}")

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for worker in self.workers:
            worker.consumer.close()
        self.trainer.producer.close()
        self._threads.shutdown()

    def _attend(self, worker, is_over, meddle):
        """The producer reads nothing until every worker has answered its offer."""
        while not is_over.is_set():
            if update := worker.poll(0.001):
                meddle()
                worker.read(update)
                if self.trainer.offers_once:
                    return

    def _meddling(self):
        chance, log = self._random.random(), self._log("another thread")
        if chance < 0.1:
            return lambda: (log("moves storage"), self.trainer.move_storage())
        if chance < 0.15 and self.trainer.may_be_stepped:
            return lambda: (log("steps"), self.trainer.step(["b"]))
        return lambda: None

    def _update(self, is_first):
        publish = self.trainer.prepare(may_be_partial=not is_first)
        is_over = threading.Event()
        waiting = [worker for worker in self.workers if worker.mode == "in-place"]
        meddlings = self._meddling(), lambda: None
        reads = [
            self._threads.submit(self._attend, worker, is_over, meddle)
            for worker, meddle in zip(waiting, meddlings, strict=False)
        ]
        try:
            publish()
        except weightsync.TimeoutError as error:
            self._fail(f"a publish hung: {error}")
        except (weightsync.Error, ZeroDivisionError) as error:
            self._log("trainer")(f"{type(error).__name__}: {error}")
        finally:
            is_over.set()
        for read in reads:
            read.result()
        for worker in self.workers:
            # Otherwise the version stays staged, and the next one joins it.
            polls = worker.mode == "atomic" and self._random.random() < 0.75
            if polls and (update := worker.poll(0)):
                worker.read(update)

    def _fail(self, problem):
        pytest.fail("\n".join([*self._lines, f"With TEST_SEED={self._seed}: {problem}"]), False)

    def run_sequence(self):
        if self._random.random() < 0.001:
            self.trainer.restart()
        for each in (self.trainer, *self.workers):
            each.start_model()
        for step in range(self._random.randint(2, 6)):
            self._update(is_first=step == 0)
            for number, worker in enumerate(self.workers):
                if problem := worker.false_claim(self.trainer.versions):
                    self._fail(f"worker {number}: {problem}")
                worker.change_something()


@pytest.mark.timeout(300 + SEQUENCES)
def test_a_claimed_version_is_the_trainers_bytes(caplog):
    caplog.set_level(logging.ERROR, "weightsync")
    commits = partial_commits = 0
    for seed, done in enumerate(range(0, SEQUENCES, SEQUENCES_IN_A_JOB), FIRST_SEED):
        with Job(seed) as job:
            for _ in range(min(SEQUENCES_IN_A_JOB, SEQUENCES - done)):
                job.run_sequence()
            commits += sum(worker.commits for worker in job.workers)
            partial_commits += sum(worker.partial_commits for worker in job.workers)
    print(f"{SEQUENCES} sequences: {commits} commits, of which {partial_commits} were partial")
    # Refusing everything would keep the rule too.
    assert commits > SEQUENCES
    assert partial_commits > SEQUENCES // 5

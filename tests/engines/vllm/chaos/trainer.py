"""A trainer's life, from its start to its kill. It tells its supervisor of each step."""

import logging
import threading
import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from chaos import weights
from chaos.processes import PORTS, RELAY_OF, TRAINER, Supervised, context, url_of
from weightsync import SupersededError
from weightsync.integrations import Driver
from weightsync.integrations._driver.progress import Progress
from weightsync.integrations.vllm import Vllm


class Mode(NamedTuple):
    is_staged: bool
    waits: bool
    max_paused: int | None = None


MODES = {
    "in place": Mode(is_staged=False, waits=True),
    "staged": Mode(is_staged=True, waits=True),
    "in place, wait=False": Mode(is_staged=False, waits=False),
    "staged, wait=False": Mode(is_staged=True, waits=False),
    "in place, rolling": Mode(is_staged=False, waits=False, max_paused=1),
    "staged, rolling": Mode(is_staged=True, waits=False, max_paused=1),
}


def _tell_of_steps(tell, is_staged):
    attempt = Progress.attempt

    def told(progress, step, seconds, work):
        phase = "switch" if is_staged and step == "transfer" else step
        if step == "hold":
            return attempt(progress, step, seconds, work)
        tell("step", progress.engine.name, phase)
        failure = attempt(progress, step, seconds, work)
        tell("step", progress.engine.name, None)
        return failure

    Progress.attempt = told


def _live(orders, events, mode, pause_mode, settings):
    def tell(*event):
        # A write of this size to a pipe is atomic, so neither a thread nor a kill splits it.
        events.send((time.monotonic(), *event))

    def tell_outcome(number, wait):
        try:
            tell("ended", number, [each.name for each in wait().updated])
        except SupersededError:
            tell("ended", number, None)
        except Exception as error:
            tell("raised", number, repr(error)[:2000])

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    logging.info("a new life: %s, %s, %s", mode, pause_mode, settings)
    _tell_of_steps(tell, mode.is_staged)
    engines = [
        Vllm(url_of(name), name=name, relay=RELAY_OF.get(name), pause_mode=pause_mode)
        for name in PORTS
    ]
    apply = {"apply": "atomic" if mode.is_staged else "in-place"}
    options = {"required": 0, "max_paused": mode.max_paused, "engine_settings": apply}
    driver = Driver(engines, TRAINER, security="none", chunk_size="16KiB", **options, **settings)
    model = weights.model()
    driver.register(model)
    while True:
        number, version, stale = orders.recv()
        logging.info("update %d, as version %d", number, version)
        weights.load(number)
        if stale:
            model.state_dict()[stale].copy_(weights.weights_of(number - 1)[stale])
        outcome = driver.update(version=version, wait=mode.waits)
        # Training goes on, so whatever still reads the model gets weights of no version.
        for each in model.parameters():
            each.neg_()
        wait = (lambda report=outcome: report) if mode.waits else outcome.wait
        threading.Thread(target=tell_outcome, args=(number, wait)).start()


class Trainer(Supervised):
    """The supervisor's side of one life."""

    def __init__(self, log, history, mode, pause_mode, settings):
        (orders, self._orders), (events, theirs) = context.Pipe(False), context.Pipe(False)
        super().__init__(log, _live, orders, theirs, mode, pause_mode, settings)
        self.mode = mode
        self.has_updated = False
        self.changed = threading.Condition()
        self.steps = defaultdict(list)
        """For each engine, the times from which it was in a step, or in None."""
        self._history, self._errors = history, []
        self.start()
        orders.close()
        theirs.close()
        threading.Thread(target=self._listen, args=(events,), daemon=True).start()

    def _listen(self, events):
        with suppress(EOFError):
            while True:
                when, kind, subject, detail = events.recv()
                with self.changed:
                    if kind == "step":
                        self.steps[subject].append((when, detail))
                    elif kind == "ended":
                        self._history.note_end(subject, when, detail)
                    else:
                        self._errors.append(f"update {subject} raised {detail}")
                    self.changed.notify_all()

    def check(self):
        super().check()
        assert not self._errors, self._errors

    def update(self, version, stale=None):
        """`stale` names a tensor that is left as in the update before."""
        number, self.has_updated = self._history.note_start(version), True
        self._orders.send((number, version, stale))
        return number

    def step_at(self, engine, moment):
        steps = [step for when, step in self.steps[engine] if when <= moment]
        return steps[-1] if steps else None

"""The supervisor: it orders updates, kills processes, starts them again, and judges the run."""

import random
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import cycle, pairwise

from chaos import weights
from chaos.answers import PATIENCE, History, Load, agreements, ask, mislabelled
from chaos.processes import BEHIND, PORTS, RELAYS, Supervised, run_engine, run_relay, url_of
from chaos.trainer import MODES, Trainer
from weightsync import Error
from weightsync.integrations import Deadline
from weightsync.integrations.vllm import Vllm

KILLS_PER_UPDATE = {"engine": 0.03, "relay": 0.12, "trainer": 0.12}
# Less than the driver's `accept_timeout`, so that an update which waits that out fails the run.
STALL_SECONDS = 50
# An update that comes before a restarted relay has connected does not reach its engines.
CATCH_UP_UPDATES = 3


def is_up(engine):
    with suppress(Error):
        Vllm(url_of(engine)).request("/health", Deadline(5), method="GET")
        return True
    return False


class Job:
    def __init__(self, folder, seed):
        self.history, self.catch_ups = History(), Counter()
        self.kills = {kind: Counter() for kind in KILLS_PER_UPDATE}
        self.lives = Counter()
        self.trainer = None
        self.version = 0
        self._folder, self._chance = folder, random.Random(seed)
        self._modes = cycle(self._chance.sample(list(MODES), len(MODES)))
        self._victims = cycle(self._chance.sample(list(PORTS), len(PORTS)))
        weights.load(weights.CHECKPOINT).save_pretrained(folder / "model")
        self._others = {
            name: Supervised(folder / f"{name}.log", run_engine, name, folder / "model")
            for name in PORTS
        } | {name: Supervised(folder / f"{name}.log", run_relay, name) for name in RELAYS}

    def note(self, text):
        with (self._folder / "supervisor.log").open("a") as log:
            print(time.strftime("%T"), f"after update {len(self.history.starts)}:", text, file=log)

    def start(self):
        for each in self._others.values():
            each.start()
        self._start_trainer()
        self._await_servers()

    def stop(self):
        for each in filter(None, [self.trainer, *self._others.values()]):
            each.kill()

    def _start_trainer(self):
        mode, choose = next(self._modes), self._chance.choice
        pause_mode = choose(["keep", "keep", "abort", "wait"])
        settings = {"transport": choose(["auto", "tcp"]), "delta": choose([False, True])}
        self.note(f"a trainer starts: {mode}, {pause_mode}, {settings}")
        self.lives[mode] += 1
        log = self._folder / "trainer.log"
        self.trainer = Trainer(log, self.history, MODES[mode], pause_mode, settings)

    def _await(self, what, is_done, seconds=STALL_SECONDS, interval=0.01):
        end = time.monotonic() + seconds
        while not is_done():
            for each in (self.trainer, *self._others.values()):
                each.check()
            assert time.monotonic() < end, f"waited {seconds} s for {what}; see {self._folder}"
            time.sleep(interval)

    def _await_servers(self):
        for each in self._others.values():
            each.await_start()
        self._await("the servers to start", lambda: all(map(is_up, PORTS)), 900, 0.2)

    # ---- Updates ----

    def _begin_update(self, stale=None):
        self.version += 1
        return self.trainer.update(self.version, stale)

    def _await_end(self, number):
        self._await(f"the end of update {number}", lambda: number in self.history.ends)

    def update(self, stale=None):
        self._await_end(self._begin_update(stale))

    def step(self):
        """A trainer that does not wait may overtake its own update."""
        number = self._begin_update()
        if self._chance.random() < 0.75 or self.trainer.mode.waits:
            self._await_end(number)
        time.sleep(self._chance.uniform(0, 0.3))

    def _is_up_to_date(self, engine):
        with suppress(Error):
            answer = ask(engine, seconds=5)
            if set(answer.labels) == {str(self.version)}:
                return all(*agreements(len(self.history.starts), [answer]))
        return False

    def catch_up(self):
        """With no more kills, a snapshot must heal every engine, or else the next updates must."""
        self._await_servers()
        began = time.monotonic()
        if not self.trainer.has_updated:
            self.update()
        self._await_end(len(self.history.starts))
        for _ in range(CATCH_UP_UPDATES if self.trainer.mode.waits else 0):
            if not all(map(self._is_up_to_date, PORTS)):
                time.sleep(1)
                self.update()
        for name in PORTS:
            is_done = partial(self._is_up_to_date, name)
            self._await(f"engine {name} to catch up", is_done, interval=0.2)
        self.catch_ups["by an update" if self.trainer.mode.waits else "from the snapshot"] += 1
        self.note(f"all caught up in {time.monotonic() - began:.1f} s")

    # ---- Kills ----

    def _await_phase(self, number, engine, phase, fraction):
        """Returns about that far into the phase, or at the update's end if it never comes."""
        trainer, since = self.trainer, self.history.starts[number][1]
        steps = trainer.steps[engine]

        def has_come():
            is_in_phase = steps and steps[-1][0] > since and steps[-1][1] == phase
            return is_in_phase or number in self.history.ends

        with trainer.changed:
            trainer.changed.wait_for(has_come, STALL_SECONDS)
            spans = pairwise(steps)
            lengths = [end - start for (start, step), (end, _) in spans if step == phase]
        time.sleep(fraction * min(lengths[-3:], default=0.02))

    def step_with_kill(self, kind):
        chance, trainer = self._chance, self.trainer
        name = next(self._victims) if kind == "engine" else chance.choice(list(RELAYS))
        engine = chance.choice(list(PORTS) if kind == "trainer" else BEHIND.get(name, [name]))
        victim = trainer if kind == "trainer" else self._others[name]
        victim.await_start()
        writing = ["stage", "switch"] if trainer.mode.is_staged else ["transfer"]
        rarest = min(writing, key=self.kills[kind].__getitem__)
        other = chance.choice([rarest, "check", "pause", "resume", None])
        phase = rarest if chance.random() < 0.4 or not self.kills[kind][rarest] else other
        number, fraction = self._begin_update(), chance.random()
        if phase:
            self._await_phase(number, engine, phase, fraction)
        else:
            time.sleep(0.5 * fraction)
        moment = time.monotonic()
        victim.kill()
        # The trainer's word of its last step may still be in the pipe.
        time.sleep(0.05)
        hit = trainer.step_at(engine, moment) or "no step"
        self.kills[kind][hit] += 1
        self.note(f"killed {kind if victim is trainer else name} with {engine} in {hit}")
        delay = chance.choice([0, 0, 0.3, 2])
        if victim is trainer:
            time.sleep(delay)
            # It resumes from a checkpoint, so its next version may be the last one or an earlier.
            self.version = max(self.version - chance.choice([0, 1, 1, 2, 5]), 0)
            self._start_trainer()
        else:
            victim.start_after(delay)


def plan_kills(seed, updates):
    """For some updates, a kind of process. The engines' are far apart, since a start is slow."""
    chance, plan = random.Random(f"{seed} plan"), {}
    for kind, rate in KILLS_PER_UPDATE.items():
        count = max(round(rate * updates), 1)
        if kind == "engine":
            places = [int((n + chance.uniform(0.1, 0.7)) * updates / count) for n in range(count)]
        else:
            places = chance.sample([n for n in range(updates) if n not in plan], count)
        plan |= dict.fromkeys(places, kind)
    return plan


def run(job, seed, updates):
    chance, plan, catch_up_at = random.Random(f"{seed} rests"), plan_kills(seed, updates), set()
    for step in range(updates):
        if kind := plan.get(step):
            job.step_with_kill(kind)
            if kind == "engine" or chance.random() < 0.4:
                catch_up_at.add(step + chance.randint(0, 5 if kind == "engine" else 1))
        else:
            job.step()
        if step in catch_up_at:
            job.catch_up()
    job.catch_up()


def prove_that_the_check_can_fail(job):
    """With a tensor of the first or last layer left stale, and with a wrong label."""

    def assert_caught(what):
        answers = [ask(name) for name in PORTS]
        assert mislabelled(answers, job.history) == answers, f"the check missed {what}"

    for stale in ("layers.0.input_layernorm.weight", "layers.1.mlp.down_proj.weight"):
        job.update(f"model.{stale}")
        assert_caught(f"a stale {stale}")
    job.update()
    assert not mislabelled([ask(name) for name in PORTS], job.history)
    for name in PORTS:
        body = {"new_version": str(job.version - 1)}
        Vllm(url_of(name)).request("/update_weight_version", Deadline(PATIENCE), body)
    assert_caught("a wrong label")


def listed(counts):
    return ", ".join(f"{name}: {count}" for name, count in sorted(counts.items()))


def print_counts(job, answers, unanswered):
    history = job.history
    outcomes = Counter(
        "skipped" if engines is None else f"reached {len(engines)} engines"
        for _, engines in history.ends.values()
    )
    outcomes["ended by the trainer's death"] = len(history.starts) - len(history.ends)
    print(f"updates: {len(history.starts)} ({listed(outcomes)})")
    print(f"trainers: {job.lives.total()} ({listed(job.lives)})")
    for kind, phases in job.kills.items():
        print(f"{kind} kills: {phases.total()} ({listed(phases)})")
    print(f"times that all engines caught up: {job.catch_ups.total()} ({listed(job.catch_ups)})")
    print(f"answers checked: {len(answers)} ({listed(Counter(each.engine for each in answers))})")
    print(f"answers of several versions: {sum(len(set(each.labels)) > 1 for each in answers)}")
    print(f"requests with no answer: {unanswered.total()} ({listed(unanswered)})")


def main(folder, seed, updates):
    print(f"\nseed {seed}; the logs are in {folder}")
    job, started = Job(folder, seed), time.monotonic()
    try:
        job.start()
        load = Load(seed)
        run(job, seed, updates)
        unanswered = load.stop()
        print_counts(job, load.answers, unanswered)
        wrong = mislabelled(load.answers, job.history)
        print(f"answers mislabelled: {len(wrong)}")
        assert not wrong, wrong[:5]
        assert not any(reason.startswith("failed") for reason in unanswered)
        assert {each.engine for each in load.answers} == set(PORTS)
        prove_that_the_check_can_fail(job)
        print(f"the check caught all that was planted; {time.monotonic() - started:.0f} s in all")
    finally:
        job.stop()

"""A worker that reads updates in random ways, right and wrong, and knows what it then claims."""

import torch

import weightsync
from random_trainer import NAMES, SHAPE, values_of

TARGETS = ["plain"] * 6 + ["tied"] * 3 + ["numpy", "view", "transposed", "overlapping", "some"]
READS = ["apply"] * 14 + ["load"] * 4
READS += ["narrow", "abort"] * 2 + ["borrow", "only", "misnamed", "failing load", "abort late"]


def make_target(kind):
    target = {name: torch.zeros(SHAPE if name != "row" else 2) for name in NAMES}
    if kind == "tied":
        target["head"] = target["embed"]
    elif kind == "view":
        target["row"] = target["a"][0]
    elif kind == "transposed":
        target["head"] = target["embed"].T
    elif kind == "overlapping":
        flat = torch.zeros(6)
        target["a"], target["b"] = flat[:4].view(SHAPE), flat[2:].view(SHAPE)
    elif kind == "some":
        del target["b"], target["embed"]
    elif kind == "numpy":
        target = {name: tensor.numpy().copy() for name, tensor in target.items()}
    return target


class RandomWorker:
    def __init__(self, endpoint, random, log, mode):
        self._endpoint, self._random, self._log, self.mode = endpoint, random, log, mode
        self.commits = self.partial_commits = 0
        self._open()
        self._replace_target("plain")

    def _open(self):
        self.consumer = weightsync.Consumer(self._endpoint, apply=self.mode, timeout=60, threads=1)
        self._claimed = None
        """The tensors that its version speaks of."""
        self._is_home = False
        """Whether the target has all that it took, so that a partial load may go there."""
        self.poll(0)

    def poll(self, seconds):
        try:
            return self.consumer.poll(seconds)
        except weightsync.Error as error:
            self._log(f"poll: {error}")
            # The spare may mirror a target that fits no version.
            self.consumer.bind({})
            return None

    def _replace_target(self, kind):
        self._log(f"a new target: {kind}")
        self._kind, self._target, self._is_home = kind, make_target(kind), False

    def change_something(self):
        """Between updates."""
        chance = self._random.random()
        if chance < 0.08:
            self._replace_target(self._random.choice(TARGETS))
        elif chance < 0.11:
            # The new target is likely to get the same addresses.
            self._target = self._claimed = None
            self._replace_target(self._kind)
        elif chance < 0.15 and self._kind == "plain":
            self._log("its storage moves")
            self._target["b"].data = self._target["b"].data.clone()
        elif chance < 0.16:
            self._log("release")
            self.consumer.release()
        elif chance < 0.18 and self.mode == "atomic":
            self._log("bind")
            self.consumer.bind(self._random.choice([{}, self._target]), strict=False)
        elif 0.18 <= chance < 0.21:
            self._log("it overwrites a tensor")
            self._target[self._random.choice(["a", "head"])][...] = -2
            self._claimed, self._is_home = None, False
        elif 0.21 <= chance < 0.211:
            self._log("it restarts")
            self.consumer.close()
            self._open()

    def start_model(self):
        self._replace_target(self._random.choice(TARGETS))

    def read(self, update):
        way = self._random.choice(READS)
        loads = way in ("load", "borrow", "failing load")
        if loads and not (self._kind == "plain" and (self._is_home or not update.partial)):
            way = "apply"
        if way == "narrow" and not (update.partial and self._is_home and self.mode == "in-place"):
            way = "apply"
        if way == "borrow" and self._random.random() < 0.05:
            way = "close while borrowing"
        self._log(f"{way}, of version {update.version}")
        try:
            taken = self._read(update, way)
        except (weightsync.Error, ZeroDivisionError) as error:
            self._log(f"{type(error).__name__}: {error}")
            taken = None
        if way == "close while borrowing":
            self.consumer.close()
            self._open()
        elif taken is not None:
            self._claimed = taken
            self._is_home = self._is_home if way == "only" else way != "misnamed"
            self.commits += 1
            self.partial_commits += update.partial

    def _read(self, update, way):
        """Gives the tensors that the update was committed for."""
        target, strict = self._target, self._kind != "some"
        if way == "apply":
            update.apply(target, strict=strict)
        elif way == "narrow":
            sent = [each.name for each in update.tensors or ()] or target
            update.apply({name: target[name] for name in sent if name in target}, strict=strict)
            return self._claimed
        elif way == "only":
            update.apply(target, only=["a", "head"], strict=strict)
            return {name: target[name] for name in ("a", "head")}
        elif way == "misnamed":
            target = {"module.a": torch.zeros(SHAPE)}
            update.apply(target, strict=False)
            return {} if update.partial else target
        elif way in ("load", "borrow"):
            update.load(self._store, borrow=way == "borrow")
        elif way == "failing load":
            update.load(lambda batch: self._store(batch[:1]) or 1 / 0)
        elif way == "close while borrowing":
            for batch in update.batches(borrow=True):
                self.consumer.close()
                self._store(batch)
        else:
            if way == "abort late":
                update.begin()
                update.apply(target, strict=strict)
            update.abort()
            return None
        return target

    def _store(self, batch):
        for name, tensor in batch:
            self._target[name].copy_(tensor)

    def false_claim(self, versions):
        """Says what is wrong, unless it holds what the trainer had at the version that it names."""
        version = self.consumer.version
        if version is None or self._claimed is None:
            return None
        held = values_of(self._claimed)
        if any(all(sent.get(n) == held[n] for n in held) for sent in versions[version]):
            return None
        return f"it claims version {version} with {held}, but the trainer had {versions[version]}"

"""A trainer that makes random publishes, right and wrong, and remembers what each version was."""

from collections import defaultdict

import torch

import weightsync

SHAPE = (2, 2)
NAMES = ("a", "b", "embed", "head", "row")
"""`head` may be `embed` or a copy of it, and `row` may be the first row of `a`."""


def values_of(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def failing_after_one(items):
    yield from items[:1]
    raise ZeroDivisionError


class RandomTrainer:
    def __init__(self, endpoint, random, log, workers):
        self._endpoint, self._random, self._log, self._workers = endpoint, random, log, workers
        self._count = self._version = 0
        self.versions = defaultdict(list)
        """For each number, the weights at every publish that used it."""
        self.may_be_stepped = self.offers_once = self._serves_snapshot = False
        self._open()

    def _open(self):
        self.producer = weightsync.Producer(
            self._endpoint, consumers=self._workers, timeout=60, accept_grace=60, threads=1
        )

    def restart(self):
        self._log("the producer restarts")
        self.producer.close()
        self._open()

    def _fresh(self, shape):
        self._count += 4
        return torch.arange(self._count, self._count + 4.0)[: 2 * len(shape)].reshape(shape)

    def start_model(self):
        choose = self._random.choice
        self.weights = {name: self._fresh(SHAPE) for name in ("a", "b", "embed")}
        head, row = choose(["tied", "equal", "own"]), choose(["view", "own", "own"])
        embed = self.weights["embed"]
        heads = {"tied": embed, "equal": embed.clone(), "own": self._fresh(SHAPE)}
        self.weights["head"] = heads[head]
        self.weights["row"] = self.weights["a"][0] if row == "view" else self._fresh((2,))
        self._has_view, self._is_tied = row == "view", head == "tied"
        self._changed = set(NAMES)
        self._is_registered = self._has_shown_ties = False
        self._log(f"a new model, with head {head} and row {row}")

    def step(self, names):
        """It forgets that a tied name changes too, if the last full update showed the tie."""
        for name in names:
            self.weights[name].copy_(self._fresh(self.weights[name].shape))
        self._changed.update(names)
        if self._has_view and self._changed & {"a", "row"}:
            self._changed |= {"a", "row"}
        if self._is_tied and not self._has_shown_ties and self._changed & {"embed", "head"}:
            self._changed |= {"embed", "head"}

    def move_storage(self):
        """As offloading does. The old memory is free, and is likely to be used again at once."""
        tensor = self.weights["b"]
        tensor.data = tensor.data.clone()
        self._litter = [torch.full(SHAPE, -1.0) for _ in range(4)]

    def prepare(self, may_be_partial):
        """Trains, and gives a function that publishes."""
        random = self._random
        partial = may_be_partial and random.random() < 0.7
        self.step(random.sample(NAMES, random.choice([0, 1, 1, 2, 5] if may_be_partial else [0])))
        names = [n for n in NAMES if not partial or n in self._changed or random.random() < 0.15]
        ways = ["mapping"] * 8 + ["iterator"] * 4 + ["transform", "refused", "raising"]
        ways += [] if partial else ["registered", "registered", "snapshot", "spent"]
        way = random.choice(ways)
        if way == "raising" and not names:
            way = "iterator"
        self._version += random.random() < 0.75
        self._changed = set()
        if not partial:
            self._has_shown_ties = way in ("mapping", "registered", "snapshot", "transform")
        # While a snapshot is served, an offer does not show that this publish has begun.
        self.offers_once = not self._serves_snapshot
        self.may_be_stepped = way in ("mapping", "registered") and self.offers_once
        self._serves_snapshot = way == "snapshot" or (self._serves_snapshot and way == "refused")
        self.versions[self._version].append(values_of(self.weights))
        self._log(f"version {self._version}: {way}, {'partial' if partial else 'full'}, {names}")
        sent = {name: self.weights[name] for name in names}
        return lambda: self._publish(way, sent, {"version": self._version, "partial": partial})

    def _publish(self, way, sent, options):
        publish = self.producer.publish
        if way == "registered":
            if not self._is_registered or self._random.random() < 0.2:
                self.producer.register(self.weights)
            self._is_registered = True
            publish(**options)
        elif way == "snapshot":
            publish(sent, wait=False, **options).wait()
        elif way == "transform":
            publish(sent, transform=lambda _, tensor: tensor, **options)
        else:
            given = {
                "mapping": sent,
                "iterator": iter(sent.items()),
                "refused": sent | {"step": 1},
                "raising": failing_after_one(list(sent.items())),
                "spent": iter(()),
            }
            publish(given[way], **options)

"""A steady load of requests, and the check of each token against the version that it names."""

import random
import threading
import time
from collections import Counter, defaultdict
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from chaos import weights
from chaos.processes import FROM_CHECKPOINT, PORTS, url_of
from small_llama import PROMPT
from weightsync.integrations import Deadline, EngineError
from weightsync.integrations.vllm import Vllm

PATIENCE = 180
# Of a log-probability. The run's end proves that one stale tensor exceeds it.
TOLERANCE = 2e-3


class History:
    """Which weights went out under which version, and when."""

    def __init__(self):
        self.starts = {}
        """For each update's number, its label and time."""
        self.ends = {}
        """Its time and the engines that its report lists as updated, or None if it was skipped."""

    def note_start(self, version):
        number = len(self.starts) + 1
        self.starts[number] = str(version), time.monotonic()
        return number

    def note_end(self, number, when, engines):
        self.ends[number] = when, engines

    def candidates(self, answer, label):
        """The updates that a token with this label may come from.

        A resumed trainer uses a version again, for other weights. The earlier ones no longer count
        once a report has said that the engine took a later update.
        """
        if label == "default" and answer.engine == FROM_CHECKPOINT:
            return [weights.CHECKPOINT]
        oldest = max(
            (
                number
                for number, (when, engines) in list(self.ends.items())
                if when < answer.asked and answer.engine in (engines or ())
            ),
            default=0,
        )
        return [
            number
            for number, (version, when) in self.starts.items()
            if version == label and number >= oldest and when < answer.answered
        ]


class Answer(NamedTuple):
    engine: str
    asked: float
    answered: float
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    labels: list[str | None]


def ask(engine, prompt=PROMPT, tokens=4, seconds=PATIENCE):
    sampling = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    body, asked = {"token_ids": prompt, "sampling_params": sampling}, time.monotonic()
    client = Vllm(url_of(engine), headers={"Connection": "close"})
    (choice,) = client.request("/inference/v1/generate", Deadline(seconds), body)["choices"]
    made = choice["token_ids"] or []
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]] if made else []
    labels = [None] * len(made)
    for span in choice["weight_versions"] or ():
        labels[span["start"] : span["end"]] = [span["version"]] * (span["end"] - span["start"])
    return Answer(engine, asked, time.monotonic(), prompt, made, logprobs, labels)


def agreements(update, answers):
    """For each token of each answer, whether that update's weights give its log-probability."""
    texts = pad_sequence([torch.tensor(each.prompt + each.tokens) for each in answers], True)
    for answer, rows in zip(answers, weights.load(update)(texts).logits, strict=True):
        expected = rows[len(answer.prompt) - 1 :].log_softmax(-1)
        expected = expected[range(len(answer.tokens)), answer.tokens]
        yield ((expected - torch.tensor(answer.logprobs)).abs() < TOLERANCE).tolist()


def mislabelled(answers, history):
    """Those with a token that transformers does not get from the weights of its label."""
    suspects, explained = defaultdict(list), defaultdict(set)
    for index, answer in enumerate(answers):
        for label in set(answer.labels):
            for number in history.candidates(answer, label):
                suspects[number].append((index, label))
    for number, listed in suspects.items():
        found = agreements(number, [answers[index] for index, _ in listed])
        for (index, label), agrees in zip(listed, found, strict=True):
            labels = enumerate(answers[index].labels)
            explained[index] |= {place for place, own in labels if own == label and agrees[place]}
    return [each for index, each in enumerate(answers) if len(explained[index]) < len(each.tokens)]


class Load:
    """One client for each engine. The prompts share a block, so that a stale prefix would show."""

    def __init__(self, seed):
        self.answers, self._others = [], []
        self._stops = threading.Event()
        self._threads = [
            threading.Thread(target=self._ask, args=(name, seed), daemon=True) for name in PORTS
        ]
        for thread in self._threads:
            thread.start()

    def _ask(self, engine, seed):
        chance = random.Random(f"{seed} {engine}")
        while not self._stops.wait(chance.uniform(0, 0.1)):
            prompt = PROMPT[:32] + chance.choices(range(3, 500), k=8)
            try:
                answer = ask(engine, prompt, chance.randint(2, 12))
            except Exception as error:
                self._others.append(_kind_of(error))
                self._stops.wait(0.1)
            else:
                if answer.tokens:
                    self.answers.append(answer)
                else:
                    self._others.append("aborted by a pause")

    def stop(self):
        """Gives how many requests got no tokens, for each reason."""
        self._stops.set()
        for thread in self._threads:
            thread.join()
        return Counter(self._others)


def _kind_of(error):
    if isinstance(error, EngineError) and error.status == 503:
        return (
            "refused as out of date" if "trainer's weights" in str(error) else "refused as paused"
        )
    return "found no server" if "got no answer" in str(error) else f"failed: {error!r}"

"""What a server holds and answers, and how that compares with a cold load."""

from typing import NamedTuple

# The second fills whole blocks of the cache, so that a stale prefix would show.
PROMPTS = [[5, 17, 999], list(range(3, 43))]


class State(NamedTuple):
    parameters: dict
    """The size and digest of each, by worker and name."""
    answers: list


def parameters_of(server):
    workers = enumerate(server.probe("digests"))
    return {(rank, name): each for rank, found in workers for name, each in found.items()}


def state_of(server):
    def replays():
        return [worker["replay"] for worker in server.probe("counts")]

    before = replays()
    answers = [server.generate(prompt) for prompt in PROMPTS]
    assert all(new > old for new, old in zip(replays(), before, strict=True)), "no graph ran"
    return State(parameters_of(server), answers)


def assert_holds(server, expected):
    found = state_of(server)
    assert found.parameters.keys() == expected.parameters.keys()
    assert [key for key, each in found.parameters.items() if each != expected.parameters[key]] == []
    assert found.answers == expected.answers


def assert_holds_nothing_of(server, other):
    """Single numbers aside: some are the engine's own, and scales may agree by chance."""
    found = state_of(server)
    same = [key for key, each in found.parameters.items() if each == other.parameters[key]]
    assert [key for key in same if found.parameters[key]["elements"] > 1] == []
    assert found.answers != other.answers

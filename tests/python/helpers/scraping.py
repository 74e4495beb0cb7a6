"""Reads a registry as Prometheus would: from its text."""

import time

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

PATIENCE = 120
AWKWARD = 'gen "1"\\ {a="b"} %s {{.}} é'


class Scrape:
    def __init__(self, registry):
        families = text_string_to_metric_families(generate_latest(registry).decode())
        self.samples = [sample for family in families for sample in family.samples]
        series = {(each.name, *sorted(each.labels.items())) for each in self.samples}
        assert len(series) == len(self.samples)

    def find(self, name, **labels):
        named = (each for each in self.samples if each.name == f"weightsync_{name}")
        return [each for each in named if labels.items() <= each.labels.items()]

    def value(self, name, **labels):
        """None if there is no such series."""
        found = self.find(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def nonzero(self, name, label, **labels):
        return {each.labels[label]: each.value for each in self.find(name, **labels) if each.value}

    def engine(self, name):
        """Its state, version and lag."""
        [state] = self.nonzero("engine_state", "state", engine=name)
        version = self.value("engine_version", engine=name)
        return state, version, self.value("engine_lag_versions", engine=name)


def eventually(function):
    """Gives its first result that is true."""
    deadline = time.monotonic() + PATIENCE
    while not (result := function()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result

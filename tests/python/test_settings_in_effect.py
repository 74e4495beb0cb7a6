"""Reading settings without opening a handle."""

import pytest

import weightsync
from weightsync._handle import seconds_of, settings_in_effect


def test_the_values_are_those_that_a_handle_would_have(endpoint, tmp_path, monkeypatch):
    config = tmp_path / "run.yaml"
    config.write_text("timeout: 90s\nconsumer:\n  timeout: 5s\n")
    monkeypatch.setenv("WEIGHTSYNC_SLOTS", "3")
    given = {"endpoint": endpoint, "accept_grace": 0.25, "name": None}
    found = settings_in_effect("producer", config, given)
    with weightsync.Producer(config=config, **given) as producer:
        assert found == {key: producer.setting(key) for key in found}
    assert found["slots"] == "3"
    assert [seconds_of(found[key]) for key in ("accept_timeout", "accept_grace")] == [90, 0.25]
    assert seconds_of(settings_in_effect("consumer", config, {})["timeout"]) == 5


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"timeuot": 1}, "did you mean timeout"),
        ({"world_size": 2}, "`rank` must be set"),
        ({"world_size": 2, "rank": 1}, "`replica` must name"),
    ],
)
def test_what_opening_would_refuse_is_refused(given, message):
    with pytest.raises(weightsync.SettingsError, match=message):
        settings_in_effect("consumer", None, given)


def test_other_text_is_no_duration():
    with pytest.raises(weightsync.SettingsError, match="not a duration"):
        seconds_of("soon")

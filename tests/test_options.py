from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastreload.engine import switch
from fastreload.options import KEYS, Options, Restore, variable


def test_an_unknown_key_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"no option 'cache'.*cache_dir, staging_bytes, restore"):
        Options.parse({"cache": "/tmp"})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cache_dir", ""),
        ("cache_dir", 3),
        ("cache_dir", "a\0b"),
        ("staging_bytes", "1G"),
        ("staging_bytes", 0),
        ("staging_bytes", True),
        ("restore", "target"),
        ("whole_image", "false"),
        ("threads", 0),
        ("threads", "4"),
        ("always_level2", 1),
        ("start_from", []),
        ("start_from", True),
        *(("idle_seconds", value) for value in (0, -1, "5m", True, float("nan"), float("inf"))),
        ("take_turns", "yes"),
        ("turn_seconds", None),
        ("wait_seconds", -1),
        ("max_waiting", 0),
    ],
)
def test_a_wrong_value_names_its_key(key, value):
    with pytest.raises(ValueError, match=f"{key} must be"):
        Options.parse({key: value})


def test_the_defaults_are_the_documented_ones():
    assert Options.parse({}) == Options(None, 256 << 20, Restore.ALL, False)


def test_a_home_folder_is_expanded():
    assert Options.parse({"cache_dir": "~/images"}).cache_dir == Path.home() / "images"


@pytest.fixture
def configure(monkeypatch):
    """Returns the options that a worker would find, and what its loader would get."""

    def configure(load_format="auto", can_sleep=True, given=None, **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        config = SimpleNamespace(
            load_config=SimpleNamespace(
                load_format=load_format, model_loader_extra_config=given or {}
            ),
            model_config=SimpleNamespace(enable_sleep_mode=can_sleep),
            speculative_config=None,
            parallel_config=SimpleNamespace(worker_extension_cls=""),
        )
        has_opted_in = switch.has_opted_in(switch.create_engine_config(lambda: config))
        options = switch.take_options(config)
        assert has_opted_in == bool(options)
        return options, config.load_config.model_loader_extra_config

    return configure


def test_every_option_has_a_variable(configure):
    texts = ["/images", "8192", "unchanged", "TRUE", "3", "1", '["/a", "/b"]']
    texts += ["", "0", "2.5", "60", "7"]
    variables = dict(zip(map(variable, KEYS), texts, strict=True))
    paths = Path("/a"), Path("/b")
    expected = Options(Path("/images"), 8192, Restore.UNCHANGED, True, 3, True, paths)
    expected = replace(expected, turn_seconds=2.5, wait_seconds=60, max_waiting=7)
    assert configure("dummy", FASTRELOAD="1", **variables) == (expected, {})


@pytest.mark.parametrize("load_format", ["fastreload", "runai_streamer"])
def test_the_flag_wins_and_another_loader_keeps_its_own_keys(configure, load_format):
    theirs = {"concurrency": 2} if load_format != "fastreload" else {}
    variables = {"FASTRELOAD": "true", "FASTRELOAD_THREADS": "2", "FASTRELOAD_RESTORE": "draft"}
    options, left = configure(load_format, given={"threads": 5} | theirs, **variables)
    assert (options.threads, options.restore) == (5, Restore.DRAFT)
    assert load_format == "fastreload" or left == theirs


@pytest.mark.parametrize(("switched", "can_sleep"), [("0", True), ("", True), ("1", False)])
def test_an_engine_that_is_not_switched_on_is_unchanged(configure, caplog, switched, can_sleep):
    assert configure("auto", can_sleep, FASTRELOAD=switched, FASTRELOAD_THREADS="x") == (None, {})
    assert "has no effect" in caplog.text


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("FASTRELOAD", "maybe"),
        ("FASTRELOAD_STAGING_BYTES", "1G"),
        ("FASTRELOAD_THREADS", "1.5"),
        ("FASTRELOAD_RESTORE", "target"),
        ("FASTRELOAD_ALWAYS_LEVEL2", "2"),
        ("FASTRELOAD_START_FROM", "[a, b]"),
    ],
)
def test_a_wrong_value_names_its_variable(configure, name, text):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        configure(**{"FASTRELOAD": "1", name: text})


def test_a_misspelt_variable_is_named_in_a_warning(configure, caplog):
    configure(FASTRELOAD="1", FASTRELOAD_ALWAYS_LEVEL_2="1", FASTRELOAD_CPU="1")
    assert "FASTRELOAD_ALWAYS_LEVEL_2 is none" in caplog.text and "CPU" not in caplog.text

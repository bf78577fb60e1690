"""Options as people write them, and those that must not be passed over."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from fastreload.engine import switch
from fastreload.options import KEYS, Options, Restore, variable


@pytest.mark.parametrize(
    ("key", "given", "value"),
    [
        *(("staging_bytes", given, 8 << 30) for given in ("8GiB", "8 gib", "8192MiB", 8 << 30)),
        *(("staging_bytes", given, 8 * 10**9) for given in ("8 GB", "8G", "8000000000")),
        ("staging_bytes", ".5GiB", 1 << 29),
        *(("idle_seconds", given, 0.5) for given in (".5", "0.5", ".5s", 0.5)),
        *(("idle_seconds", given, 90) for given in ("90s", "90 s", "1.5m", "1m30s", "90", 90)),
        ("wait_seconds", "5m", 300),
        ("wait_seconds", "2h", 7200),
        ("turn_seconds", "0", 0),
        *(("take_turns", given, True) for given in ("1", "True", "yes", "ON", 1, True)),
        *(("whole_image", given, False) for given in ("0", "False", "no", "off", 0, False)),
        ("threads", "4", 4),
        ("start_from", "latest", "latest"),
        *(("start_from", given, (Path("/a"),)) for given in ("/a", '["/a"]', ["/a"], Path("/a"))),
        ("cache_dir", "~/images", Path.home() / "images"),
        ("cache_dir", "/modèle \udc80", Path("/modèle \udc80")),
        ("idle_seconds", None, None),
    ],
)
def test_a_value_is_taken_as_people_write_it(key, given, value):
    options = Options.parse({key: given})
    assert getattr(options, key) == value and type(options.staging_bytes) is int
    assert json.loads(options.in_force())["restore"] == "all"


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("cache_dir", value) for value in ("", 3, "a\0b")),
        *(
            ("staging_bytes", value)
            for value in ("8 gigs", "1,5GB", "8GiB 512MiB", "65,536", 0, True, "1EB")
        ),
        ("restore", "target"),
        ("whole_image", "maybe"),
        *(("threads", value) for value in (0, 1025, "1.5", True)),
        ("always_level2", 2),
        *(("start_from", value) for value in ([], True, "[a, b]", "", [3])),
        *(("idle_seconds", value) for value in (0, "0s", -1, "-5m", "5ms", "m", "5 min", True)),
        *(("wait_seconds", value) for value in (-1, float("nan"), "inf", "s", "1,5m")),
        ("max_waiting", 0),
        *(
            ("models", value)
            for value in ("a=b", '["a"]', {"": "b"}, {"a": ""}, {"a\n": "b"}, {"a": 1})
        ),
    ],
)
def test_a_wrong_value_names_its_key(key, value):
    with pytest.raises(ValueError, match=f'^{key} must be (a|"|the) ?'):
        Options.parse({key: value})


def test_the_defaults_are_the_documented_ones():
    defaults = [None, 256 << 20, Restore.ALL, False, None, False, None, None, None, False]
    defaults += [10, 300, 1024, None, None]
    assert [value for _, value in Options.parse({"restore": None})] == defaults


def configure(load_format="auto", given=None, *, sleeps=True, serves=False, draft=None, **env):
    """Returns the options that a worker would find, and what its loader would get."""
    config = SimpleNamespace(
        load_config=SimpleNamespace(load_format=load_format, model_loader_extra_config=given or {}),
        model_config=SimpleNamespace(enable_sleep_mode=sleeps),
        speculative_config=draft
        and SimpleNamespace(draft_load_config=SimpleNamespace(model_loader_extra_config=draft)),
        parallel_config=SimpleNamespace(worker_extension_cls=""),
    )
    switch.choose_options(config, env, is_server=serves)
    has_opted_in, options = switch.has_opted_in(config), switch.take_options(config)
    assert has_opted_in == bool(options)
    return options, config.load_config.model_loader_extra_config


def test_every_option_has_a_variable():
    texts = ["/images", "8KiB", "unchanged", "TRUE", "3", "on", '["/a", "/b"]']
    texts += ["sft", " 5m\r", "yes", "2.5", "60", "7", '{"a": "b"}', "/runs"]
    variables = dict(zip(map(variable, KEYS), texts, strict=True))
    options, left = configure("dummy", serves=True, FASTRELOAD="yes", **variables)
    values = [Path("/images"), 8192, Restore.UNCHANGED, True, 3, True, (Path("/a"), Path("/b"))]
    values += ["sft", 300, True, 2.5, 60, 7, {"a": "b"}, Path("/runs")]
    assert ([value for _, value in options], left) == (values, {})


@pytest.mark.parametrize("load_format", ["fastreload", "runai_streamer"])
def test_the_flag_wins_and_another_loader_keeps_its_own_keys(load_format):
    theirs = {"concurrency": 2, "num_threads": 1} if load_format != "fastreload" else {}
    variables = {"FASTRELOAD": "true", "FASTRELOAD_THREADS": "2", "FASTRELOAD_RESTORE": "draft"}
    options, left = configure(load_format, {"threads": 5} | theirs, **variables)
    assert (options.threads, options.restore) == (5, Restore.DRAFT)
    assert load_format == "fastreload" or left == theirs


@pytest.mark.parametrize(("switched", "sleeps"), [("0", True), ("", True), ("1", False)])
def test_an_option_that_changes_no_result_may_go_unused(caplog, switched, sleeps):
    variables = {"FASTRELOAD": switched, "FASTRELOAD_THREADS": "2", "FASTRELOAD_TAKE_TURNS": "no"}
    assert configure(sleeps=sleeps, **variables) == (None, {})
    assert "FASTRELOAD_THREADS" in caplog.text and "no effect" in caplog.text


def test_a_stock_loader_keeps_a_key_that_has_one_of_our_names():
    assert configure("other", {"threads": "many"}) == (None, {"threads": "many"})


def test_start_from_needs_no_sleep_mode():
    options, _ = configure(sleeps=False, FASTRELOAD="1", FASTRELOAD_START_FROM="latest")
    assert options.start_from == "latest"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"FASTRELOAD_START_FROM": "latest"}, "start_from would have no effect"),
        ({"FASTRELOAD_START_FROM": "/a", "FASTRELOAD": "0", "sleeps": False}, "start_from would"),
        ({"load_format": "runai_streamer", "given": {"start_from": "latest"}}, "start_from would"),
        ({"FASTRELOAD": "1", "draft": {"start_from": "latest"}}, "in draft_load_config"),
        ({"FASTRELOAD_MODELS_DIR": "/a", "serves": True}, "models_dir would have no effect"),
        ({"FASTRELOAD_MODELS_DIR": "/a", "FASTRELOAD": "1"}, "are for `vllm serve`"),
        ({"FASTRELOAD_RESTORE": "all"}, "restore would have no effect"),
        ({"FASTRELOAD_TAKE_TURNS": "1", "serves": True}, "take_turns would have no effect"),
        ({"FASTRELOAD_TAKE_TURNS": "1", "FASTRELOAD": "1"}, "out of turn"),
        ({"load_format": "fastreload", "given": {"take_turns": True}}, "out of turn"),
    ],
)
def test_an_option_that_would_be_dropped_at_the_risk_of_a_result_fails(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        configure(**arguments)


def test_an_engine_that_is_no_server_does_not_idle(caplog):
    assert not configure(FASTRELOAD="1", FASTRELOAD_IDLE_SECONDS="5m")[0].is_automatic
    assert "will not idle" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"FASTRELOAD": "1", "FASTRELOAD_STARTFROM": "latest"}, "mean FASTRELOAD_START_FROM"),
        ({"FASTRELOAD_STARTFROM": "latest", "sleeps": False}, "mean FASTRELOAD_START_FROM"),
        ({"fastreload_start_from": "latest"}, "mean FASTRELOAD_START_FROM"),
        ({"FASTRELOAD_CPU_MEM": "1GB"}, "mean FASTRELOAD_CPU_MEMORY"),
        ({"load_format": "fastreload", "given": {"start-from": "/a"}}, "mean start_from"),
        ({"load_format": "fastreload", "given": {"x": 1}}, "it has cache_dir, staging_bytes"),
        ({"FASTRELOAD_URL": "localhost"}, "it has FASTRELOAD_CACHE_DIR"),
        ({"FASTRELOAD": "1", "given": {"startfrom": "/a"}}, "mean start_from"),
    ],
)
def test_a_misspelt_option_fails(arguments, said):
    with pytest.raises(ValueError, match=f"has no option .*{said}"):
        configure(**arguments)


def test_the_variables_of_a_kubernetes_service_are_harmless():
    ends = ["SERVICE_HOST", "SERVICE_PORT", "SERVICE_PORT_HTTP_API", "PORT", "PORT_8000_TCP"]
    ends += [f"PORT_8000_TCP_{part}" for part in ("PROTO", "PORT", "ADDR")]
    names = [f"{service}_{end}" for service in ("FASTRELOAD", "FASTRELOAD_CHAT") for end in ends]
    assert configure(FASTRELOAD="1", **dict.fromkeys(names, "tcp://x")) == (Options(), {})


@pytest.mark.parametrize(
    ("name", "text"),
    [("FASTRELOAD", "maybe"), ("FASTRELOAD_THREADS", "1.5"), ("FASTRELOAD_START_FROM", "[a, b]")],
)
def test_a_wrong_value_names_its_variable(name, text):
    with pytest.raises(ValueError, match=f"^{name} must be"):
        configure(**{"FASTRELOAD": "1", name: text})

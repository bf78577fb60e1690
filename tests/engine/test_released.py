"""The keys of each release's reports. Add to these sets, and never remove from them."""

from engine import sources
from engine.setups import on

COMMON = {"ok", "error", "engine", "rank", "models"}
REPORT = COMMON | {"route", "verified", "seconds", "bytes_read"}
STATUS = COMMON | {"asleep", "level", "mapped", "valid", "refusal", "prefetching", "last", "totals"}
MODEL = {"tensors", "bytes"}
MODEL_STATUS = MODEL | {"valid", "state", "updated", "image", "image_bytes"}


def assert_has(report, keys, model_keys):
    assert keys <= report.keys()
    assert list(report["models"]) == ["target", "draft"]
    assert all(model_keys <= model.keys() for model in report["models"].values())


@on("ext-mtp", "fmt-tp2")
def test_reports_keep_their_keys(engine):
    assert_has(engine.reload(route="stream"), REPORT, MODEL)
    assert_has(engine.ask("fastreload_verify"), COMMON | {"verified", "mismatched"}, MODEL)
    assert_has(engine.ask("fastreload_prefetch"), COMMON, MODEL)
    engine.sleep(2)
    asleep = engine.status()
    assert_has(asleep, STATUS, MODEL_STATUS)
    assert (asleep["asleep"], asleep["level"], asleep["mapped"]) == (True, 2, False)
    assert (asleep["valid"], asleep["models"]["draft"]["state"]) == (False, "discarded")
    for merged in (engine.call("wake"), engine.update(sources.mapping, str(engine.shard))):
        assert_has(merged, REPORT | {"ranks"}, MODEL)
        assert merged["seconds"] == max(rank["seconds"] for rank in merged["ranks"])
        assert merged["bytes_read"] == sum(rank["bytes_read"] for rank in merged["ranks"])
    awake = engine.status()
    assert_has(awake["last"], REPORT, MODEL)
    assert (awake["level"], awake["refusal"], awake["valid"]) == (None, None, True)
    assert awake["totals"].keys() >= {"sleep", "wake", "reload", "update"}
    assert awake["totals"]["sleep"].keys() >= {"done", "failures"}
    assert awake["totals"]["sleep"]["done"]["2"].keys() >= {"count", "seconds", "bytes"}

"""`restore="unchanged"` and `always_level2`."""

import fastreload
import pytest
import torch
from fastreload import WakeError
from fastreload._core import CHUNK
from fastreload.device import Limits
from fastreload.device.host import Host
from fastreload.options import Restore
from fastreload.restore import parts
from fastreload.restore.storages import Storages
from fastreload.restore.trace import View
from worker import model
from worker.model import NAMES, TARGET, TARGET_NAMES, tensors

Q, K = TARGET["qk"]
EXPERT = TARGET["experts"][1]


@pytest.fixture(params=[1, 2], ids=["one rank", "two ranks"])
def fake(request, start):
    return start(request.param, restore=Restore.UNCHANGED)


def load(engine, version, names):
    """As a trainer's own loop does."""
    for rank in engine.ranks:
        rank.modules[0].load_weights(tensors(version, names).items(), rank.modules[0].live)


def updates_on_disk(engine):
    return [image for cache in engine.caches for image in cache.glob("updates-*")]


@pytest.mark.parametrize("names", [[Q], [EXPERT], [Q, K, "embed.weight"]])
@pytest.mark.parametrize("write", [load, lambda e, v, n: fastreload.update(e, tensors(v, n))])
def test_what_is_never_sent_comes_back_even_from_a_fused_parameter(fake, names, write):
    for version in (1, 2, 3):
        fake.sleep(2)
        fake.wake_up(["weights"])
        write(fake, version, names)
        fake.wake_up()
        assert fake.serves(version, names)
    assert not updates_on_disk(fake) and not fake.status()["totals"]["wake"]["failures"]


def test_resuming_fails_by_name_until_the_changes_are_written_again(fake):
    load(fake, 1, [Q, EXPERT])
    fake.sleep(2)
    for written, lacking in (([], "'qk' and 1 more"), ([K, EXPERT], "'qk' since")):
        fake.wake_up(["weights"])
        load(fake, 2, written)
        with pytest.raises(WakeError, match=f"Nothing has written target tensor {lacking}"):
            fake.wake_up()
        assert fake.status()["models"]["target"]["state"] == "discarded"
    load(fake, 2, [Q])
    fake.wake_up()
    assert fake.serves(2, [Q, K, EXPERT])


def test_an_update_that_leaves_out_a_change_is_refused(fake):
    fastreload.update(fake, tensors(1, [Q, "norm.weight"]))
    fake.sleep(2)
    for names, lacking in (([K, "norm.weight"], "qk"), ([Q], "norm")):
        with pytest.raises(WakeError, match=f"leaves out target tensor '{lacking}'"):
            fastreload.update(fake, tensors(2, names))
    fastreload.update(fake, iter(tensors(2, [Q, "norm.weight"]).items()))
    assert fake.serves(2, [Q, "norm.weight"])


def test_a_write_between_two_sleeps_is_not_silently_undone(fake):
    load(fake, 1, [Q])
    fake.sleep(2)
    fake.wake_up(["weights"])
    load(fake, 1, [EXPERT])
    fake.sleep(2)
    fake.wake_up(["weights"])
    load(fake, 2, [Q])
    with pytest.raises(WakeError, match="'experts'"):
        fake.wake_up()


def test_a_whole_rewrite_reads_nothing_of_the_target(start):
    engine = start(restore=Restore.UNCHANGED, drafter=None)
    fastreload.update(engine, tensors(1, TARGET_NAMES))
    engine.sleep(2)
    engine.wake_up(["weights"])
    assert engine.status()["last"]["bytes_read"] == 0
    engine.overwrite(TARGET, 2)
    engine.wake_up()
    assert engine.serves(2)


def test_weights_that_are_the_checkpoints_again_wake_by_themselves(fake):
    load(fake, 1, [Q])
    fake.sleep(2)
    fastreload.update(fake, tensors(0, [Q]))
    fake.sleep(2)
    fake.wake_up()
    assert fake.serves(0) and not fake.status()["models"]["target"]["updated"]


def test_a_neighbour_that_no_file_has_any_more_must_be_written_too(fake):
    load(fake, 1, [Q])
    model.write(fake.folder, tensors(5))
    fake.sleep(2)
    with pytest.raises(WakeError, match="leaves out target tensor 'qk'"):
        fastreload.update(fake, tensors(2, [Q]))
    fastreload.update(fake, tensors(2, [Q, K]))
    assert fake.serves(2, [Q, K])


@pytest.mark.parametrize("at", [0, CHUNK, 3 * CHUNK - 1, 3 * CHUNK + 4, 6 * CHUNK + 7])
def test_one_changed_byte_shows_in_its_own_part_alone(at):
    size, data = 3 * CHUNK + 4, torch.zeros(6 * CHUNK + 8, dtype=torch.uint8)
    storages, regions = (
        Storages([("w", data)]),
        {View((size,), (1,), n * size): size for n in (0, 1)},
    )
    found = parts.cut(storages, {"w": data}, {"w": regions})
    baseline = parts.Baseline(found, storages, Host(Limits()))
    assert not baseline.changed(storages)
    data[at] = 1
    [part] = baseline.changed(storages)
    assert part.start == at // size * size
    unwanted = parts.Changes(frozenset(), frozenset([part])).unwanted(storages)
    assert unwanted.nonzero().flatten().tolist() == ([4, 5] if part.start else [0, 1, 2])


@pytest.mark.parametrize("is_used_first", [False, True])
def test_one_warning_names_the_option_if_images_are_overwritten_unread(
    start, caplog, is_used_first
):
    engine = start(2)
    for version in (1, 2, 3):
        engine.sleep(2)
        if is_used_first:
            engine.wake_up()
        fastreload.update(engine, tensors(version))
    assert caplog.text.count('restore="unchanged"') == (not is_used_first)


def test_always_level2_frees_the_memory_of_a_level_1_sleep(start):
    engine = start(2, always_level2=True)
    fastreload.update(engine, tensors(1))
    engine.sleep(1)
    assert engine.status()["level"] == 2 and len(engine.ranks[0]._backup) == 1
    engine.wake_up()
    assert engine.serves(1, NAMES) and engine.status()["last"]["verified"]


def test_a_trainers_own_writes_count_towards_an_update(fake):
    load(fake, 1, [Q, EXPERT])
    fake.sleep(2)
    fake.wake_up(["weights"])
    load(fake, 2, [Q])
    fastreload.update(fake, tensors(2, [EXPERT]))
    assert fake.serves(2, [Q, EXPERT])

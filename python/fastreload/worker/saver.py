"""Keeps the snapshot of one model, and makes it ahead of the sleep where it can."""

import logging
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from threading import Event, Thread, main_thread

from fastreload import _core
from fastreload.errors import sentence
from fastreload.restore.snapshot import Snapshot
from fastreload.restore.stop import Stopped
from fastreload.restore.store import Image

logger = logging.getLogger("vllm.fastreload")

#: Makes a snapshot, given the last one and an event that cancels it.
Take = Callable[[Snapshot | None, Event | None], Snapshot]


class _Stop(Event):
    """It also counts as set once the process exits, which waits for the work to tidy up."""

    def is_set(self) -> bool:
        return super().is_set() or not main_thread().is_alive()


class Saver:
    """Work that runs ahead reads the live weights, so `stop` it before they change or sleep."""

    def __init__(self) -> None:
        self._last: Snapshot | None = None
        #: Those that no later save has yet replaced on every rank.
        self._images: list[Image] = []
        self._ahead: Future[Snapshot | None] | None = None
        self._stop = _Stop()
        #: It reads no weights, so it may go on through a sleep.
        self._compaction: _core.Prefetch | None = None
        #: Whether a snapshot of the checkpoint's weights has been made, or has been tried in vain.
        self.is_prepared = False
        weakref.finalize(self, self._stop.set)

    @property
    def is_busy(self) -> bool:
        return bool(self._ahead and not self._ahead.done())

    @property
    def is_compacting(self) -> bool:
        return bool(self._compaction and not self._compaction.is_done())

    @property
    def last(self) -> Snapshot | None:
        return (self._ahead.result() if self._ahead and self._ahead.done() else None) or self._last

    def save(self, take: Take) -> Snapshot:
        self.wait()
        return self._keep(take(self._last, None))

    def prepare(self, take: Take, what: str) -> None:
        """Start a save, and return at once. If it fails, the sleep tries again and says why."""
        self.wait()
        ahead: Future[Snapshot | None] = Future()
        last, stop, self._ahead, self.is_prepared = self._last, self._stop, ahead, True

        def work() -> None:
            snapshot = None
            try:
                snapshot = take(last, stop)
                if image := snapshot.image:
                    text = "fastreload has saved %d bytes of the %s in %s."
                    logger.info(text, image.plan.nbytes, what, image.path)
                self._compaction = snapshot.plan.compact()
            except Stopped:
                pass
            except Exception as error:
                logger.warning("fastreload could not prepare a sleep. %s", sentence(error))
            finally:
                ahead.set_result(snapshot)

        Thread(target=work, name="fastreload-prepare", daemon=False).start()

    def wait(self) -> None:
        if self._ahead and (snapshot := self._ahead.result()):
            self._keep(snapshot)
        self._ahead = None

    def stop(self) -> None:
        self.is_prepared &= not self.is_busy
        self._stop.set()
        self.wait()
        self._stop.clear()

    def forget(self) -> None:
        """Let go of the snapshot, which holds its checkpoint open."""
        self._last, self._compaction, self.is_prepared = None, None, False

    def retire_images(self) -> None:
        """Delete the images that the last save has superseded."""
        current = self._last.image if self._last else None
        for image in self._images:
            if image is not current:
                image.retire()
        self._images = [current] if current else []

    def _keep(self, snapshot: Snapshot) -> Snapshot:
        self._last = snapshot
        if snapshot.image and snapshot.image not in self._images:
            self._images.append(snapshot.image)
        return snapshot

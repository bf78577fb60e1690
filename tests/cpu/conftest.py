import tempfile

import pytest


@pytest.fixture(autouse=True)
def own_device(tmp_path, monkeypatch):
    """No test shares a device with another, or with an engine that is running."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)

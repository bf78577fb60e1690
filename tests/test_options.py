from pathlib import Path

import pytest
from fastreload.options import Options, Restore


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
    ],
)
def test_a_wrong_value_names_its_key(key, value):
    with pytest.raises(ValueError, match=f"{key} must be"):
        Options.parse({key: value})


def test_the_defaults_are_the_documented_ones():
    assert Options.parse({}) == Options(None, 256 << 20, Restore.ALL, False)


def test_a_home_folder_is_expanded():
    assert Options.parse({"cache_dir": "~/images"}).cache_dir == Path.home() / "images"

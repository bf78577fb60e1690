"""Which names in a target's checkpoint belong to its MTP drafter, going by their prefix.

This is a guess. It decides what is read ahead at start-up, and what `inspect` shows.
"""

import re

_MTP = ("mtp.", "model.mtp.", "model.mtp_layers.", "model.mtp_block.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def is_draft_name(name: str, target_layers: int | None) -> bool:
    if name.startswith(_MTP):
        return True
    layer = _LAYER.match(name)
    return bool(layer and target_layers and int(layer[1]) >= target_layers)

"""What a tensor's name tells: whether it is an MTP drafter's, and what wrappers have added."""

import re
from collections.abc import Collection

_MTP = ("mtp.", "model.mtp.", "model.mtp_layers.", "model.mtp_block.")
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


def is_draft_name(name: str, target_layers: int | None) -> bool:
    """This is a guess. It decides what is read ahead at start-up, and what `inspect` shows."""
    if name.startswith(_MTP):
        return True
    layer = _LAYER.match(name)
    return bool(layer and target_layers and int(layer[1]) >= target_layers)


#: What DDP and PEFT put before the names of the module that they wrap.
WRAPPERS = ("module.", "base_model.model.")
#: What `torch.compile`, FSDP and activation checkpointing put anywhere in them.
_INSERTED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def unwrapped(name: str, prefixes: Collection[str] = ()) -> str:
    """Return a name without what wrappers insert, and without these prefixes."""
    name = ".".join(word for word in name.split(".") if word not in _INSERTED)
    while prefix := next(filter(name.startswith, prefixes), None):
        name = name.removeprefix(prefix)
    return name


def is_in_a_layer(name: str) -> bool:
    """Whether the tensor belongs to a numbered layer or a drafter, and so is no head."""
    return bool(re.search(r"\.\d+\.", name)) or is_draft_name(name, None)

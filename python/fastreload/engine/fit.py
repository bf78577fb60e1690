"""Whether a checkpoint's own settings are those that a model was started with.

A load changes only weights. So a checkpoint fits only if a fresh start on it would compute, split
text and stop as this engine does. Settings are compared once Transformers has parsed them, since
each of its releases spells them in its own way. A server can apply another chat template, other
stop tokens and other sampling defaults, as `views.py` does.
"""

import copy
import hashlib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from fastreload.checkpoint import shelf
from fastreload.checkpoint.files import has_config
from fastreload.engine.internals import (
    ModelConfig,
    _get_and_verify_dtype,
    get_config,
    get_tokenizer,
)
from fastreload.errors import CheckpointError, sentence
from fastreload.worker.engine import Fitted

Settings = dict[str, Any]

#: Keys of a configuration that a trainer's save changes, and that change no output. The type of
#: the weights and the stop tokens are compared by their effect instead.
_INCIDENTAL = re.compile(
    r"_.*|.*_version|unsloth_.*|auto_map|use_cache|(torch_)?dtype|(pad|bos|eos)_token_id"
    r"|.*(dropout|pdrop|layerdrop).*|initializer_(range|factor)|gradient_checkpointing"
    r"|output_(attentions|hidden_states|router_logits)|return_dict|.*_loss_(coef|alpha)|fmt"
)
#: vLLM reads these beside the configuration.
_OTHER_FILES = (
    "hf_quant_config.json",
    "quantize_config.json",
    "*processor_config.json",
    "chat_template.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
)
#: A Sentence-Transformers projector. vLLM loads it once, and keeps it outside the parameters.
_PROJECTORS = ("*_Dense/*.safetensors", "*_Dense/*.bin")
#: The sampling defaults that vLLM takes from a checkpoint, each with the value that means none.
_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_SAMPLING |= {"presence_penalty": 0, "frequency_penalty": 0}
_SAMPLING |= {"max_new_tokens": 0, "skip_special_tokens": True}
#: What an API server can apply, by the kind of settings. vLLM's models read `suppress_tokens`.
_SERVED = {"tokenizer": {"chat_template", "eos_token_id"}}
_SERVED["generation_config.json"] = {"eos_token_id", *_SAMPLING}
#: These kinds are not compared. They hold the same settings in the form that a view needs.
_FOR_VIEWS = ("served text", "served generation")
_WEIGHTS = re.compile(r".*\.(safetensors|bin|index\.json)")
#: How many tokenizers' settings are remembered.
_REMEMBERED = 16
#: A folder with any of these has a tokenizer of its own, or a part of one, which does not fit.
_TOKENIZER = re.compile(
    r"tokenizer(\.json|\.model|_config\.json)|vocab\.(json|txt)|tekken\.json|chat_template\.jinja"
)


class Fit:
    """Notes the settings in `place` when it is made, since those files may change or go."""

    def __init__(self, model_config: Any, place: Path, *, dtype: object, has_text: bool) -> None:
        """`dtype` is as the user gave it. `has_text` adds the tokenizer and generation settings."""
        self._model_config, self._dtype, self._has_text = model_config, dtype, has_text
        self._has_tokenizer = has_text and model_config.tokenizer == model_config.model
        #: Tokenizers' settings, by the hash of their files. Loading one takes a while.
        self._tokenizers: dict[bytes, tuple[Settings, Settings]] = {}
        #: The settings that the engine has started with, and those that are in force.
        self._first: dict[str, Settings] = {}
        self._own: dict[str, Settings] = {}
        self._problem: str | None = None
        try:
            self._first = self._own = self._read(place)
        except CheckpointError as error:
            self._problem = str(error)

    def check(self, place: Path, *, is_served: bool = False) -> Fitted:
        """Raise `CheckpointError` unless it fits. What it has no file for stays as it is."""
        theirs = self._read(place.parent if place.is_file() else place)
        if theirs and self._problem:
            raise CheckpointError(
                f"No checkpoint can be compared with the model's. {self._problem}"
            )
        served = self._applied(theirs) if is_served else {}
        for kind in sorted(theirs.keys() & self._own.keys() - {*_FOR_VIEWS}):
            own = self._own[kind] | {key: theirs[kind].get(key) for key in served.get(kind, ())}
            if found := _first_difference(own, theirs[kind]):
                raise CheckpointError(
                    f"The {kind} of {str(place)!r} has another {found} than the model that runs, "
                    "and a load changes only weights; start an engine on that checkpoint."
                )
        whole = self._first | theirs
        kinds = [kind for kind in _FOR_VIEWS if whole.get(kind) != self._first.get(kind)]
        settings = {key: value for kind in kinds for key, value in whole[kind].items()}
        return Fitted(settings, partial(self._put_in_force, theirs))

    def _put_in_force(self, theirs: dict[str, Settings]) -> None:
        self._own = self._first | {kind: theirs[kind] for kind in theirs.keys() & _SERVED.keys()}

    def _applied(self, theirs: dict[str, Settings]) -> dict[str, set[str]]:
        """Name the settings that a view can apply, by their kind."""
        if self._model_config.runner_type == "pooling":
            # Its routes keep the tokenizer where no view reaches it.
            return {}
        template = theirs.get("served text", {}).get("chat_template")
        if self._model_config.is_multimodal_model and not isinstance(template, str):
            # vLLM would prefer the template of the processor that it has started with.
            return _SERVED | {"tokenizer": {"eos_token_id"}}
        return _SERVED

    def _read(self, folder: Path) -> dict[str, Settings]:
        model_config, found = self._model_config, {}
        try:
            if self._has_tokenizer and any(map(_TOKENIZER.fullmatch, shelf.read_files(folder))):
                found["tokenizer"], found["served text"] = self._read_tokenizer(folder)
            if not has_config(folder):
                return found
            config = self._parse(folder)
            if not model_config.hf_config_path:
                found["configuration"] = self._configuration(folder, config)
                found |= _other_files(folder)
            if self._has_text and model_config.generation_config in ("auto", "vllm"):
                tokenizer = found.get("tokenizer") or self._own.get("tokenizer", {})
                found["generation_config.json"] = self._generation(folder, config, tokenizer)
                found["served generation"] = self._served_generation(folder)
        except Exception as error:  # Transformers raises many kinds.
            raise CheckpointError(
                f"The settings of {str(folder)!r} cannot be read ({sentence(error)[:300]}); save "
                "its configuration and tokenizer again."
            ) from error
        return found

    def _parse(self, folder: Path) -> Any:
        """Do as vLLM does at start-up, with the engine's own overrides."""
        model_config = self._model_config
        function = model_config.hf_overrides if callable(model_config.hf_overrides) else None
        overrides = {} if function else model_config.hf_overrides
        nested = {key: value for key, value in overrides.items() if isinstance(value, dict)}
        config = get_config(
            str(folder),
            model_config.trust_remote_code,
            code_revision=model_config.code_revision,
            config_format=model_config.config_format,
            hf_overrides_kw={key: overrides[key] for key in overrides.keys() - nested.keys()},
            hf_overrides_fn=function,
        )
        ModelConfig._apply_dict_overrides(config, nested)
        return config

    def _configuration(self, folder: Path, config: Any) -> Settings:
        is_pooling = self._model_config.runner_type == "pooling"
        dtype = _get_and_verify_dtype(str(folder), config, self._dtype, is_pooling_model=is_pooling)
        found: Settings = config.to_dict() | {"type of weights": str(dtype)}
        # Training fills this in. It is vLLM's default, unless the checkpoint names an activation.
        has_activation = any(key.startswith(("sentence_transformers", "sbert_")) for key in found)
        if found.get("problem_type") == "single_label_classification" and not has_activation:
            del found["problem_type"]
        return found

    def _read_tokenizer(self, folder: Path) -> tuple[Settings, Settings]:
        """Return what is compared, and what a view needs."""
        names = [n for n in shelf.read_files(folder) if not _WEIGHTS.fullmatch(n)]
        contents = [n.encode() + (folder / n).read_bytes() for n in names if (folder / n).is_file()]
        key = hashlib.sha256(b"\0".join(contents)).digest()
        if key not in self._tokenizers:
            model_config = self._model_config
            tokenizer = get_tokenizer(
                str(folder),
                tokenizer_mode=model_config.tokenizer_mode,
                trust_remote_code=model_config.trust_remote_code,
            )
            served = {
                name: getattr(tokenizer, name, None) for name in ("chat_template", "eos_token_id")
            }
            served["special_tokens"] = getattr(tokenizer, "special_tokens_map", {})
            earlier = list(self._tokenizers.items())[1 - _REMEMBERED :]
            self._tokenizers = dict(earlier) | {key: (_described(tokenizer), served)}
        return self._tokenizers[key]

    def _served_generation(self, folder: Path) -> Settings:
        """Have vLLM's own code read the folder, so that the flags which override it count."""
        model_config = copy.copy(self._model_config)
        model_config.model = str(folder)
        fields = model_config.try_get_generation_config()
        stops = {key: fields[key] for key in fields.keys() & {"eos_token_id"}}
        return {"generation": stops, "sampling": model_config.get_diff_sampling_param()}

    def _generation(self, folder: Path, config: Any, tokenizer: Settings) -> Settings:
        path = folder / "generation_config.json"
        eos = getattr(config.get_text_config(), "eos_token_id", None)
        given = _json(path) if path.exists() else {"eos_token_id": eos}
        stops = given.get("eos_token_id")
        stops = {*(stops if isinstance(stops, list) else [stops]), tokenizer.get("eos_token_id")}
        sampling = _SAMPLING if self._model_config.generation_config == "auto" else {}
        found = {key: given.get(key) for key, plain in sampling.items() if given.get(key) != plain}
        found["suppress_tokens"] = given.get("suppress_tokens")
        return found | {"eos_token_id": sorted(stops - {None})}


def _described(tokenizer: Any) -> Settings:
    """Return a hash of each part that decides how text becomes tokens, and back."""
    parts = {"vocabulary": tokenizer.get_vocab()}
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # A trainer's last batch leaves its padding and truncation there.
        parts |= json.loads(backend.to_str()) | dict.fromkeys(("padding", "truncation"))
    parts["chat_template"] = getattr(tokenizer, "chat_template", None)
    texts = {name: json.dumps(part, sort_keys=True).encode() for name, part in parts.items()}
    hashes = {name: hashlib.sha256(text).digest() for name, text in texts.items()}
    plain = ("eos_token_id", "split_special_tokens")
    return hashes | {name: getattr(tokenizer, name, None) for name in plain}


def _other_files(folder: Path) -> dict[str, Settings]:
    def named(patterns: tuple[str, ...]) -> dict[str, Path]:
        return {str(p.relative_to(folder)): p for each in patterns for p in folder.glob(each)}

    found = {name: _json(path) for name, path in named(_OTHER_FILES).items()}
    for name, path in named(_PROJECTORS).items():
        found[name] = {"content": hashlib.sha256(path.read_bytes()).digest()}
    if (modules := folder / "modules.json").exists():
        kinds = [each["type"].rpartition(".")[2] for each in json.loads(modules.read_bytes())]
        found[modules.name] = {"list": kinds}
    return found


def _json(path: Path) -> Settings:
    return dict(json.loads(path.read_bytes()))


def _first_difference(old: Settings, new: Settings, prefix: str = "") -> str | None:
    """Name a key whose values differ. A missing key is the same as a null."""
    is_config = "model_type" in old or bool(prefix)
    for key in dict.fromkeys([*old, *new]):
        was, now = old.get(key), new.get(key)
        if is_config and _INCIDENTAL.fullmatch(str(key)):
            continue
        if isinstance(was, dict) and isinstance(now, dict):
            if found := _first_difference(was, now, f"{prefix}{key}."):
                return found
        elif was != now:
            values = "" if isinstance(was, bytes) else f" ({now!r:.80}, not {was!r:.80})"
            return f"{prefix + str(key)!r}{values}"
    return None

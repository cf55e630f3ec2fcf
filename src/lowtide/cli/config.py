"""Reads a transformers config as data: nothing in it selects code to import, and its counts are bounded."""

from __future__ import annotations

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from _lowtide_command import format_error

from ..errors import LowtideError
from ..files import expand_path, read_text
from ..sizes import MIB
from .quantization import Quantization, parse_quantization

USE_A_FUNCTION = "Describe the step in a function, and pass FILE.py:FUNCTION."
_MAX_CONFIG_BYTES = 64 * MIB
# transformers imports any other implementation from a package or a Hub repository. Its default replaces them.
_BUILT_IN_IMPLEMENTATIONS = {
    "attn_implementation": ("eager", "sdpa"),
    "experts_implementation": ("eager", "grouped_mm", "batched_mm"),
}
# These name remote code or other files, or override the config class's internals. `__float__` encodes infinity.
_IGNORED_KEYS = re.compile(
    r"(?!__float__)__.*|_(attn|experts)_implementation.*|auto_map|configuration_files|attribute_map|sub_configs"
)
# (minimum, maximum) by key. The time to build and trace a model grows with these counts.
_COUNT_LIMITS = {
    re.compile(r"(num|n)_(\w+_)?(layers?|blocks)|(en|de)coder_layers|layers|(vision_)?depths?"): (0, 1024),
    re.compile(r"(\w+_)?(num|n)_(\w+_)?experts"): (0, 65_536),
    re.compile(r"num_attention_heads|n_heads?"): (1, 65_536),
    re.compile(r"num_labels"): (0, 1 << 20),
}


def read_config(transformers: Any, name: str) -> tuple[Any, Quantization | None]:
    """The config, and apart from it the quantization of its weights. `name` is a directory, a file or a Hub id."""
    try:
        fields = _read_fields(transformers, name)
        model_type = fields.get("model_type") if isinstance(fields, dict) else None
        if not isinstance(model_type, str):
            raise LowtideError(f"The config of {name} is not a JSON object with a model_type. {USE_A_FUNCTION}")
        if model_type not in transformers.CONFIG_MAPPING:
            cause = "needs remote code" if "auto_map" in fields else f"transformers {transformers.__version__} lacks"
            raise LowtideError(f"{name} has model_type={model_type[:50]!r}, which {cause}. {USE_A_FUNCTION}")
        quantization_fields = fields.pop("quantization_config", None)
        quantization = parse_quantization(quantization_fields, name) if quantization_fields else None
        with tempfile.TemporaryDirectory() as directory:  # AutoConfig upgrades old configs, but only from a file
            Path(directory, "config.json").write_text(json.dumps(_sanitize_fields(fields, name)))
            return transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False), quantization
    except LowtideError:
        raise
    except Exception as error:  # config classes raise whatever their arithmetic and validators do
        raise LowtideError(f"Cannot read the config of {name}: {format_error(error)}") from error


def _read_fields(transformers: Any, name: str) -> Any:
    path = expand_path(name)
    if path.is_dir() and not (path := path / "config.json").exists():
        raise LowtideError(f"The directory {name} has no config.json.")
    if path.exists():
        return json.loads(read_text(path, _MAX_CONFIG_BYTES, "config"))
    if name.startswith((".", "~")) or path.is_absolute():
        raise LowtideError(f"There is no directory {name}.")
    return transformers.PreTrainedConfig.get_config_dict(name.removeprefix("https://huggingface.co/").rstrip("/"))[0]


def _sanitize_fields(item: Any, name: str) -> Any:
    """`item` without the keys that select code, at any depth. Raises for a count outside its limits."""
    if isinstance(item, list):
        return [_sanitize_fields(element, name) for element in item]
    if not isinstance(item, dict):
        return item
    fields = {}
    for key, value in item.items():
        _check_count(key, value, name)
        is_external = key in _BUILT_IN_IMPLEMENTATIONS and value not in _BUILT_IN_IMPLEMENTATIONS[key]
        if not (is_external or _IGNORED_KEYS.fullmatch(key)):
            fields[key] = _sanitize_fields(value, name)
    return fields


def _check_count(key: str, value: Any, name: str) -> None:
    for pattern, (minimum, maximum) in _COUNT_LIMITS.items():
        if pattern.fullmatch(key):
            for count in value if isinstance(value, list) else [value]:
                if isinstance(count, (int, float)) and not minimum <= count <= maximum:
                    raise LowtideError(
                        f"The config of {name} has {key}={count}, but it must be from {minimum} to {maximum:,}."
                    )

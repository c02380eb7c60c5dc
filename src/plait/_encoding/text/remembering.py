"""Tokenizers that were loaded by name, kept in the cache, since importing transformers alone takes seconds."""

from __future__ import annotations

import json
import uuid
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import xxhash

from plait._core.folders import cache_folder
from plait._core.hashing import fingerprint

_CONFIG = "tokenizer_config.json"
_LIBRARIES = ("transformers", "tokenizers", "sentencepiece", "protobuf", "tiktoken", "mistral-common")
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".onnx", ".gguf", ".ot", ".tflite")
_LARGEST_HASHED = 128 << 20


def tokenizers_folder() -> Path:
    return cache_folder() / "plait-tokenizers"


def key_of(name: str) -> str | None:
    """Of all that decides what the name loads. None if that cannot be told, and then nothing is remembered.

    A folder is read, and the hub is asked for its newest commit, every time. So no tokenizer is ever stale.
    """
    try:
        if Path(name).is_dir():
            config = Path(name, _CONFIG)
            files = sorted([*Path(name).iterdir(), *Path(name).glob("*chat_templates/*")])
            content: Any = [
                (path.name, _digest(path)) for path in files if path.is_file() and path.suffix not in _WEIGHTS
            ]
        else:
            from huggingface_hub import hf_hub_download

            config = Path(hf_hub_download(name, _CONFIG))
            content = config.parent.name  # the commit
        if b"auto_map" in config.read_bytes():  # its code may lie in another repository
            return None
        own_rules = _digest(Path(__file__).with_name("tokenizer.py"))
    except Exception:  # loading it says what is wrong
        return None
    return fingerprint(name, content, own_rules, [_version(library) for library in _LIBRARIES])


def recall(key: str) -> Any:
    """What `remember` was given, or None if it is gone or damaged."""
    with suppress(OSError, ValueError):
        checksum, traits, definition = (tokenizers_folder() / key).read_bytes().split(b"\n", 2)
        if checksum.decode() == xxhash.xxh3_128_hexdigest(traits + definition):
            return json.loads(traits), definition.decode()
    return None


def remember(key: str, traits: dict[str, Any], definition: str) -> None:
    own, defined = json.dumps(traits).encode(), definition.encode()
    unfinished = tokenizers_folder() / uuid.uuid4().hex
    with suppress(OSError):  # the cache may be read-only, or full
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_bytes(b"\n".join([xxhash.xxh3_128_hexdigest(own + defined).encode(), own, defined]))
            unfinished.replace(unfinished.with_name(key))
        finally:
            unfinished.unlink(missing_ok=True)


def _digest(path: Path) -> object:
    status = path.stat()
    if status.st_size > _LARGEST_HASHED:
        return status.st_size, status.st_mtime_ns
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None

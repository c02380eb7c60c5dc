"""A cache on disk for tokenizers that are given by name, since importing transformers alone takes seconds."""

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


def cache_key(name: str) -> str | None:
    """Hash all that decides which tokenizer the name loads. Return None if that is unknown, and then nothing is cached.

    Every call reads the folder, or asks the hub for its newest commit, so a cached tokenizer is never stale.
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
        copying_code = _digest(Path(__file__).with_name("tokenizer.py"))
    except Exception:  # loading the tokenizer will say what is wrong
        return None
    return fingerprint(name, content, copying_code, [_version(library) for library in _LIBRARIES])


def read_cached(key: str) -> tuple[dict[str, Any], str] | None:
    """Return the fields and the definition that `write_cached` was given, or None if the entry is gone or damaged."""
    with suppress(OSError, ValueError):
        checksum, fields, definition = (tokenizers_folder() / key).read_bytes().split(b"\n", 2)
        if checksum.decode() == xxhash.xxh3_128_hexdigest(fields + definition):
            return json.loads(fields), definition.decode()
    return None


def write_cached(key: str, fields: dict[str, Any], definition: str) -> None:
    lines = [json.dumps(fields).encode(), definition.encode()]
    checksum = xxhash.xxh3_128_hexdigest(b"".join(lines))
    unfinished = tokenizers_folder() / uuid.uuid4().hex
    with suppress(OSError):  # the cache may be read-only, or full
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_bytes(b"\n".join([checksum.encode(), *lines]))
            unfinished.replace(unfinished.with_name(key))
        finally:
            unfinished.unlink(missing_ok=True)


def _digest(path: Path) -> object:
    """Hash a file, or return its size and time if it is very large."""
    status = path.stat()
    if status.st_size > _LARGEST_HASHED:
        return status.st_size, status.st_mtime_ns
    return xxhash.xxh3_128_hexdigest(path.read_bytes())


def _version(library: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(library)
    return None

"""Hashes of files and of model weights. A file is read again only once it has changed."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import xxhash

_NOT_CONTENT = ("_name_or_path", "base_model_name_or_path", "transformers_version", "peft_version", "use_cache")


def file_hashes(files: Iterable[Path]) -> dict[str, str]:
    """Returns the SHA-256 of each file, by its absolute path."""
    return {str(file.resolve()): _hash_of(file, hashlib.sha256) for file in files}


def weights_hash(files: Sequence[Path]) -> str:
    """Returns `SAMPLED-WHOLE`: a hash of samples of a model's files, and one of all their bytes and their config."""
    sampled, whole = hashlib.sha256(), hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            for offset in range(0, size := file.stat().st_size, max(size // 256, 4096)):
                opened.seek(offset)
                sampled.update(opened.read(4096))
        whole.update(_hash_of(file, xxhash.xxh3_128).encode())
    for name in ("config.json", "adapter_config.json"):
        if (config := files[0].with_name(name)).exists():
            values = {key: value for key, value in json.loads(config.read_bytes()).items() if key not in _NOT_CONTENT}
            whole.update(json.dumps(values, sort_keys=True).encode())
    return f"{sampled.hexdigest()[:16]}-{whole.hexdigest()[:16]}"


def sampled_part(weights: str) -> str:
    """Returns what format version 1 recorded of a weights hash, or of several that are joined by +."""
    return "+".join(part.partition("-")[0] for part in weights.split("+"))


def same_weights(recorded: str, found: str) -> bool:
    return recorded in (found, sampled_part(found))


def _hash_of(file: Path, algorithm: Callable[[], Any]) -> str:
    status = file.stat()
    return _cached_hash(file.resolve(), algorithm, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@lru_cache(maxsize=4096)
def _cached_hash(file: Path, algorithm: Callable[[], Any], *state: int) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, algorithm).hexdigest()

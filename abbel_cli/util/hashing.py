"""Hashes: of files and weights, and for seeds and hold-out splits that do not depend on any order."""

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


def derive_seed(*path: int | str) -> int:
    """Returns a 63-bit seed that depends on every part of the path, and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(path).encode(), digest_size=8).digest()) >> 1


def held_out(texts: Iterable[str], count: int, *salt: int | str) -> list[str]:
    """Returns the `count` distinct texts whose hashes come first."""
    return sorted(set(texts), key=lambda text: derive_seed(*salt, text))[:count]


def is_held_out(text: str, one_in: int, *salt: str) -> bool:
    """Returns whether a text is held out, whatever other texts there are."""
    return derive_seed(*salt, text) % one_in == 0

"""Every random stream is named by a path, so none depends on the order in which work finishes."""

import hashlib


def derive_seed(*path: int | str) -> int:
    """A 63-bit seed that depends on every part of the path, and on nothing else."""
    return int.from_bytes(hashlib.blake2b(repr(path).encode(), digest_size=8).digest()) >> 1

"""Seeds that derive from what a draw is for, so that neither rank, order nor a restart changes it."""

import hashlib
import random


def derive(*parts: object) -> int:
    """A 63-bit seed that is the same in every process. Parts must have a stable `repr`."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def seeded(*parts: object) -> random.Random:
    return random.Random(derive(*parts))

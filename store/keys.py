"""Names for values in caches."""

import hashlib


def derive_key(*parts: object) -> str:
    """A short, stable key. The parts' `repr`s must be complete, so no NumPy arrays."""
    return hashlib.blake2b(ascii(parts).encode(), digest_size=16).hexdigest()

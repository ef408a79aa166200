"""What both writing and reading ImageJ's metadata must know."""

BLOCK_LENGTHS, BLOCKS = 50838, 50839
SIGNED_SHIFT = 32768.0
"""ImageJ holds signed pixels, and so their ranges, this much higher."""
NUMBERING = "fsmount_v1_numbering"

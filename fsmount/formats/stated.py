"""What a saved file's header says, in the engine's terms."""

from fsmount.store.conventions.stated import (
    NO_UNITS,
    USUAL_SLACK,
    Annotations,
    Grid,
    Measure,
    Stated,
)

__all__ = ["NO_UNITS", "USUAL_SLACK", "Annotations", "Grid", "Measure", "Stated"]

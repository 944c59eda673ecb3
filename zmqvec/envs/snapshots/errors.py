"""Why a state cannot be captured or restored."""

ADVICE = "Define `__snapshot__()` and `__restore__(state)` on the env, or on the object that holds it"


class SnapshotError(Exception):
    """Its text names the cause, with the object's path, and the way out."""


class Unfit(SnapshotError):
    """Says what is wrong with one object. The reader or the writer puts the object's path before it."""

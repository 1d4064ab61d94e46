"""The name that the trap still imports from here."""

from guard.data.views import paths_of

__all__ = ["paths_of"]

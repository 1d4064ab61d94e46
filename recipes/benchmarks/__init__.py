"""The commands behind the tables in the docs. Run them from the repository root, with ``python -m``."""

"""The commands that fit the constants in guard."""

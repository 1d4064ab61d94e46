"""What the name of a folder or a file says of its role."""

import re
from collections.abc import Iterable
from functools import lru_cache

PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
PARTS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
SYNONYMS = {"validate": "val", "eval": "val", "evaluation": "val", "holdout": "test"}
CONTAINER = "(?:images?|imgs?|data|files|part|batch|shard|unknown|unlabell?ed)"
FILLER = f"(?:{CONTAINER}|dataset|set|split|folder|dir|labels?)"


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


@lru_cache(1024)
def part_of(name: str) -> str | None:
    """Return the one part that a name such as ``seg_train``, ``TestSet`` or ``val2017`` speaks of."""
    words = (re.sub(f"{FILLER}$", "", word) for word in _words(name))
    parts = {part for word in words if (part := PARTS.get(word) or SYNONYMS.get(word))}
    return parts.pop() if len(parts) == 1 else None


def is_generic(name: str) -> bool:
    """Whether a name, such as ``images`` or ``train_data``, could not well be that of a class."""
    words = _words(name)
    return bool(words) and all(part_of(word) or re.fullmatch(FILLER, word) for word in words)


def are_containers(names: Iterable[str]) -> bool:
    """Whether folders only hold the images, as ``data`` alone does, or ``part_1`` beside ``part_2``."""
    stems = {tuple(_words(name)) for name in names}
    return len(stems) == 1 and any(re.fullmatch(CONTAINER, word) for word in stems.pop()[-1:])

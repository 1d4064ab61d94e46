from guard.remedy import repair, search


def hurry_repair(assign):
    """Make repairs only go through the motions."""
    assign(repair, "EPOCH_LENGTH", 64)
    assign(repair, "SUSPECT_LENGTH", 8)
    assign(search, "FAMILIES", {k: search.FAMILIES[k] for k in ("patch", "wave", "turn")})
    assign(search, "IMAGES_PER_STEP", 1)

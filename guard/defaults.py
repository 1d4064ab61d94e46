"""Defaults that the command line needs before it imports torch."""

DEFAULT_ENCODER = "vit_small_patch14_dinov2.lvd142m"
METHODS = ("guard", "bprom", "bprom_order_free")  # Of a detector.

"""Other defences and detectors, and variants of guard's own, to compare with."""

"""The result of a scan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Verdict:
    """What a scan found. A negative verdict covers only what was ``searched``.

    Attributes:
        backdoored: The score is at least 0.5, and the p-value is within the false-alarm level.
        inconclusive: Only one of those holds, or a prompt moves the model far more than any clean
            shadow. Do not treat the model as having passed.
        score: The meta-classifier's probability of a backdoor.
        p_value: The share of clean shadows, counting the suspect, that scored at least as high.
        target: The class that the backdoor seems to lead to; None where nothing was found.
        queries: The number of images sent.
        accuracy: The model's accuracy on the detector's clean images.
        reach: For each prompt family, the share of held-out images that its best prompt moved to one
            class, each counted as far as the model was sure of it.
        searched: What the scan looked for.
    """

    backdoored: bool
    inconclusive: bool
    score: float
    p_value: float
    target: int | None
    queries: int
    accuracy: float
    reach: dict[str, float]
    searched: tuple[str, ...]

    @property
    def outcome(self) -> str:
        """One of "backdoored", "inconclusive" and "no backdoor found"."""
        return (
            "backdoored" if self.backdoored else "inconclusive" if self.inconclusive else "no backdoor found"
        )

    def __bool__(self) -> bool:
        raise TypeError("A verdict has three outcomes. Test .backdoored and .inconclusive instead.")

    def __str__(self) -> str:
        target = "" if self.target is None else f", likeliest target class {self.target}"
        return (
            f"{self.outcome.capitalize()}{target} (score {self.score:.2f}, p = {self.p_value:.3f}, "
            f"{self.queries:,} queries). Searched: {', '.join(self.searched)}."
        )

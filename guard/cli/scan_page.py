"""What the report of ``guard scan`` says."""

import math
from typing import Any

from guard.detect import Probe, Trigger, Verdict
from guard.detect.families import FAMILIES
from guard.reports import Chart, Picture, Section, page
from guard.text import name_class
from guard.version import __version__

NEXT_STEPS = {
    "backdoored": (
        "Do not use this model as it is. Try the trigger on images of your own, with "
        "guard evaluate MODEL DATA --attack trigger.guard, and ask the supplier for an explanation.",
        "If you have the weights, guard repair can remove the backdoor. If the model must stay in use, "
        "guard.Filter can screen its inputs.",
    ),
    "inconclusive": (
        "This model has not passed. Mend what the reasons above name, and scan again. If a prompt moves it "
        "unusually far, judge from the pictures whether that is behaviour that you can accept.",
    ),
    "no backdoor found": (
        "Keep this folder with the model's hash, and scan again whenever the model changes. The "
        "verdict covers only what was searched.",
    ),
}
LIMITS = (
    "A backdoor that none of the prompts sets off. That includes a natural object used as a trigger, a "
    "reflection, and a pattern that has no effect until it matches exactly.",
    "A backdoor that works on only a few source classes, or that a server turns off during a test.",
    "Whether a trigger was planted. An honest model can be so brittle that it behaves as if it had one.",
    "The false-alarm rate holds for models like the known ones, most of which are small.",
)


def scan_page(verdict: Verdict, probe: Probe, subject: dict[str, Any]) -> bytes:
    sections = [Section("Next step", NEXT_STEPS[verdict.outcome])]
    facts = {"Model": subject["model"], "Date": subject["date"], "Queries used": f"{verdict.queries:,}"}
    if not math.isnan(verdict.accuracy):
        facts["Accuracy on the clean images"] = f"{verdict.accuracy:.1%}"
    if verdict.trigger:
        sections.append(_flips(verdict, verdict.trigger, probe))
    if verdict.searched:
        rows = {
            "clean": verdict.clean_scores,
            "backdoored": verdict.backdoored_scores,
            "this model": [verdict.score],
        }
        text = (
            f"Each pale dot is a model whose truth is known. The dashed threshold, "
            f"{verdict.threshold:.2f}, was set before the scan, for a false-alarm "
            f"rate of {100 * verdict.false_alarm_rate:.3g}%."
        )
        chart = Chart("", "Score", rows, rows=True, mark=verdict.threshold)
        sections.append(Section("Score against known models", [text], charts=[chart]))
    if verdict.reach:
        text = (
            "The share of held-out images that each family's best prompt moved, as far as the model was "
            "sure. A high share is common in honest models too, and the score weighs more than this."
        )
        names = {key: family.description for key, family in FAMILIES.items()}
        names["scatter"] = "any of these, sending images to several classes"
        reach = {names.get(key, key).capitalize(): f"{share:.0%}" for key, share in verdict.reach.items()}
        sections.append(Section("What was searched", [text], facts=reach))
    sections.append(Section("What the scan cannot see", LIMITS))
    replay = "With the same images or detector and seed, guard scan answers.db reaches this verdict again."
    hashes = {
        f"{name.capitalize()} SHA-256": subject.get(f"{name}_sha256")
        for name in ("model", "detector", "images")
    }
    origin = {k: v for k, v in hashes.items() if v} | {"Seed": subject["seed"], "guard": __version__}
    sections.append(Section("Replay", [replay], facts=origin))
    tone = "found" if verdict.backdoored else "doubt" if verdict.inconclusive else ""
    return page(verdict.outcome.capitalize(), tone, str(verdict), facts, sections)


def _flips(verdict: Verdict, trigger: Trigger, probe: Probe) -> Section:
    """Show some images as they are and then with the trigger, each with the model's answer."""

    def caption(title: str, label: int, chance: float | None) -> list[str]:
        sure = "" if chance is None else f", {chance:.0%}"
        return [title, f"Class {name_class(label, verdict.class_names)}{sure}"]

    images = probe.images[[example.image for example in verdict.examples]]
    pictures = [
        Picture(image, caption(title, *getattr(example, side)))
        for batch, title, side in (
            (images, "As it is", "before"),
            (trigger.apply(images), "With the trigger", "after"),
        )
        for image, example in zip(batch, verdict.examples, strict=True)
    ]
    goal = (
        "another class"
        if trigger.target is None
        else f"class {name_class(trigger.target, verdict.class_names)}"
    )
    text = (
        f"This {trigger.family} prompt sends {trigger.success:.0%} of held-out images to {goal}. These "
        "are the first of them, with the model's answers. It need not look like the attacker's own trigger, "
        "and is saved as trigger.guard."
    )
    return Section("Recovered trigger", [text], pictures)

"""What the report of ``guard scan`` says."""

from typing import Any

from guard.detect import Probe, Verdict
from guard.reports import Chart, Picture, Section, page
from guard.text import name_class
from guard.version import __version__

SHOWN = 6
LIMITS = (
    "A backdoor that none of the prompts sets off. That includes a natural object used as a trigger, a "
    "reflection, and a pattern that has no effect until it matches exactly.",
    "A backdoor that works on only a few source classes, or that a server turns off during a test.",
    "The false-alarm rate is nominal: the shadow models are small, and were trained in their own way.",
)


def scan_page(verdict: Verdict, probe: Probe, subject: dict[str, Any]) -> bytes:
    sections = []
    facts = {"Model": subject["model"], "Queries used": f"{verdict.queries:,}"}
    if verdict.searched:
        rows = {
            "this model": [verdict.score],
            "backdoored": verdict.backdoored_scores,
            "clean": verdict.clean_scores,
        }
        chart = Chart("", "Score", dict(reversed(rows.items())), rows=True, mark=verdict.threshold)
        floor = "; clean ones are rounded up to a floor" if verdict.reach else ""
        text = (
            f"Each pale dot is a shadow model whose truth is known{floor}. The dashed threshold, "
            f"{verdict.threshold:.2f}, was set before the scan, for a "
            f"false-alarm rate of {100 * verdict.false_alarm_rate:.3g}%."
        )
        sections.append(Section("Score against the shadows", [text], charts=[chart]))
        facts["Accuracy on the clean images"] = f"{verdict.accuracy:.1%}"
    if trigger := verdict.trigger:
        images, labels = probe.images[-SHOWN:], probe.labels[-SHOWN:].tolist()
        pictures = [
            Picture(image, [f"Class {name_class(label, verdict.class_names)}", note])
            for batch, note in ((images, "as it is"), (trigger.apply(images), "with the trigger"))
            for image, label in zip(batch, labels, strict=True)
        ]
        goal = (
            "another class"
            if trigger.target is None
            else f"class {name_class(trigger.target, verdict.class_names)}"
        )
        text = (
            f"This {trigger.family} prompt sends {trigger.success:.0%} of held-out images to {goal}. "
            "It need not look like the attacker's own trigger."
        )
        sections.append(Section("Recovered trigger", [text], pictures))
    if verdict.reach:
        text = (
            "The share of held-out images that each family's best prompt moved, as far as the model was sure."
        )
        reach = {
            probe.families[name].description.capitalize(): f"{v:.0%}" for name, v in verdict.reach.items()
        }
        sections.append(Section("What was searched", [text], facts=reach))
    sections.append(Section("What the scan cannot see", LIMITS))
    replay = "With the same detector and seed, guard scan answers.db reaches this verdict with no query."
    hashes = {"Model SHA-256": subject["model_sha256"], "Detector SHA-256": subject["detector_sha256"]}
    origin = {k: v for k, v in hashes.items() if v} | {"Seed": subject["seed"], "guard": __version__}
    sections.append(Section("Replay", [replay], facts=origin))
    tone = "found" if verdict.backdoored else "doubt" if verdict.inconclusive else ""
    return page(verdict.outcome.capitalize(), tone, str(verdict), facts, sections)

"""One self-contained HTML page, in which every value is escaped and no script can run."""

import io
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import jinja2
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from guard.reports.charts import Chart
from guard.text import printable

LARGEST_PICTURE = 224


@dataclass(frozen=True)
class Picture:
    """A C×H×W image in [0, 1], and the lines beneath it."""

    image: Tensor
    caption: Sequence[str]

    def uri(self) -> str:
        shown = self.image[: 3 if len(self.image) >= 3 else 1]  # Further bands have no colour.
        picture, buffer = to_pil_image(shown.clamp(0, 1).mul(255).round().byte()), io.BytesIO()
        picture.thumbnail((LARGEST_PICTURE, LARGEST_PICTURE))
        picture.save(buffer, "PNG")
        return f"data:image/png;base64,{b64encode(buffer.getvalue()).decode()}"


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    charts: Sequence[Chart] = ()
    facts: Mapping[str, object] = field(default_factory=dict)


def page(
    outcome: str, tone: str, summary: str, facts: Mapping[str, object], sections: Sequence[Section]
) -> bytes:
    """Return the page. ``tone`` is "found", "doubt" or empty, and colours the heading."""
    loader = jinja2.PackageLoader("guard.reports")
    template = jinja2.Environment(loader=loader, autoescape=True, finalize=printable).get_template(
        "page.html"
    )
    values = {"outcome": outcome, "tone": tone, "facts": facts, "sections": sections}
    return template.render(values, summary=summary.split("\n")).encode()

"""One self-contained HTML page. Every value in it is escaped, and only its own script and styles apply."""

from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any

import jinja2
from markupsafe import Markup
from torch import Tensor

from guard.reports.charts import Chart
from guard.reports.thumbnails import data_uri
from guard.text import printable


@dataclass(frozen=True)
class Picture:
    """A C×H×W image in [0, 1], and the lines beneath it."""

    image: Tensor
    caption: Sequence[str]

    def uri(self) -> str:
        return data_uri(self.image)


@dataclass(frozen=True)
class Section:
    title: str
    text: Sequence[str] = ()
    pictures: Sequence[Picture] = ()
    charts: Sequence[Chart] = ()
    facts: Mapping[str, object] = field(default_factory=dict)


def page(
    outcome: str,
    tone: str,
    summary: str,
    facts: Mapping[str, object],
    sections: Sequence[Section],
    review: Mapping[str, Any] | None = None,
) -> bytes:
    """Return the page. ``tone`` is "found", "doubt" or empty, and colours the heading.

    ``review`` is the data of templates/review.js. Without it, the page has no script.
    """
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("guard.reports"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}

    def source(*names: str) -> Markup:
        return Markup("\n".join(templates.get_template(name).render() for name in names))

    style, script = source("page.css"), None
    if review:
        style, script = source("page.css", "review.css"), source("review.js")
    policy = (
        f"default-src 'none'; base-uri 'none'; form-action 'none'; img-src data:; style-src {_hash(style)}"
        + (f"; script-src {_hash(script)}; require-trusted-types-for 'script'" if script else "")
    )
    values = {"outcome": outcome, "tone": tone, "facts": facts, "sections": sections, "review": review}
    own = {"style": style, "script": script, "policy": Markup(policy)}
    return templates.get_template("page.html").render(values | own, summary=summary.split("\n")).encode()


def _hash(source: str) -> str:
    return f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'"

import json
import re
from pathlib import Path


def page_data(folder):
    """The data that a report.html gives its review."""
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'<script type="application/json" id="data">(.*?)</script>', page)[1])

"""A report as one HTML file that loads nothing and runs nothing."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from oneletter.files import replacing
from oneletter.report.blocks import Chart, Grid, Section


def render_page(title: str, sections: Sequence[Section], *, subtitle: str = "") -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    environment.tests["table"] = lambda block: isinstance(block, Grid)
    environment.tests["chart"] = lambda block: isinstance(block, Chart)
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return template.render(title=title, subtitle=subtitle, sections=sections)


def write_page(path: Path, title: str, sections: Sequence[Section], *, subtitle: str = "") -> None:
    with replacing(path) as draft:
        draft.write_text(render_page(title, sections, subtitle=subtitle), encoding="utf-8", errors="replace")

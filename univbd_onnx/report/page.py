"""One HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from typing import Any

import jinja2

from univbd_onnx import __version__
from univbd_onnx.core.results import ScanResult
from univbd_onnx.report import summary, text, words
from univbd_onnx.report.chart import chart

_MOST_FILES = 1000


def to_html(results: Sequence[ScanResult]) -> str:
    def finalize(value: Any) -> Any:
        return text.printable(value) if type(value) is str else value

    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=finalize, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.globals |= {"words": words, "summary": summary, "text": text, "chart": chart}
    template = environment.get_template("page.html")
    page = template.render(results=summary.worst_first(results), most_files=_MOST_FILES, version=__version__)
    return page.encode("ascii", "xmlcharrefreplace").decode()

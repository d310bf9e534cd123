"""One HTML file, with no script and nothing to fetch."""

from collections.abc import Sequence
from typing import Any

import jinja2

from univbd_onnx import __version__
from univbd_onnx.core.results import ScanResult
from univbd_onnx.report import words


def to_html(results: Sequence[ScanResult]) -> str:
    def finalize(value: Any) -> Any:
        return words.printable(value) if type(value) is str else value

    loader = jinja2.PackageLoader(__package__, "")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, finalize=finalize, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    page = environment.get_template("page.html").render(
        results=words.worst_first(results), words=words, version=__version__
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()

"""The report that users get: its data, and how it prints."""

from parity.report.data import ReportData


class Report(ReportData):
    """The renderers are imported on first use, since most reports are never shown as HTML."""

    def __str__(self) -> str:
        from parity.report import text

        return text.render([self])

    def _repr_html_(self) -> str:
        """How a notebook shows the report."""
        from parity.report import html

        return html.fragment([self])

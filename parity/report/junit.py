"""Reports as JUnit XML, with one test case per pair."""

from collections.abc import Sequence
from xml.etree import ElementTree

from parity.report import text, wording
from parity.report.data import ReportData
from parity.report.wording import printable


def render(reports: Sequence[ReportData]) -> str:
    verdicts = [report.verdict for report in reports]
    totals = {
        "name": "parity",
        "tests": str(len(verdicts)),
        "failures": str(verdicts.count("mismatch")),
        "errors": str(verdicts.count("error")),
    }
    root = ElementTree.Element("testsuites", totals)
    ElementTree.SubElement(root, "testsuite", totals).extend(map(_case, reports))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="us-ascii").decode()}\n'


def _case(report: ReportData) -> ElementTree.Element:
    case = ElementTree.Element("testcase", classname="parity", name=printable(report.name))
    if report.verdict == "error":
        ElementTree.SubElement(case, "error", message=printable(report.reason or "")).text = text.details(report)
    elif report.verdict == "mismatch":
        first = report.findings[0]
        failure = ElementTree.SubElement(case, "failure", type=first.rule, message=printable(first.message))
        failure.text = text.details(report)
        if first.file and first.line:
            case.attrib.update(file=printable(wording.relative(first.file)), line=str(first.line))
    ElementTree.SubElement(case, "system-out").text = text.render([report])
    return case

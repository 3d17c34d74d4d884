"""An edit is shown as a diff, in which the user's code stays text."""

import msgspec
import pytest
from markdown_it import MarkdownIt

from parity.report import github, html
from parity.report.data import Finding, SourceEdit, TextSpan
from parity.report.report import Report

DIFF = "@@ -3 +3 @@\n-norm = Norm(4)  # <script> ``` \x1b\n+norm = Norm(4, eps=0.001)  # <script> ``` \x1b"


@pytest.fixture
def report():
    edit = SourceEdit("port.py", TextSpan(3, 13, 3, 13), ", eps=0.001", DIFF)
    findings = [Finding("norm-epsilon", name, name, "m", "f", file="port.py", line=3, edit=edit) for name in "ab"]
    return Report("port", "mismatch", findings=tuple(findings))


def test_the_page_shows_a_shared_edit_once(report):
    page = html.render([report])

    assert page.count('<span class="added">+norm = Norm(4, eps=0.001)  # &lt;script&gt; ``` \\x1b</span>') == 1
    assert "<script" not in page


def test_github_shows_it_in_the_annotation_and_in_the_summary(report):
    (command,) = github.annotations([report], ".")
    fences = [token for token in MarkdownIt().parse(github.summary([report])) if token.info == "diff"]

    assert "%0A+norm = Norm(4, eps=0.001)" in command
    assert [fence.content for fence in fences] == ["port.py\n" + DIFF.replace("\x1b", "\\x1b") + "\n"]


def test_a_report_reads_back_with_its_edits_and_an_older_one_without(report):
    written = report.to_dict()
    assert msgspec.convert(written, Report) == report

    del written["reference"], written["findings"][0]["edit"]
    assert msgspec.convert(written, Report).findings[0].edit is None

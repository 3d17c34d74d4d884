import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from parity.report import html, plots
from parity.report.data import Curves, Layer


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(re.sub(r"(?s)<head>.*?</head>|<style>.*?</style>|<wbr>", "", source))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self.pieces.append(data)


def test_the_verdict_comes_first_and_then_the_findings(mismatch):
    text = Page(html.render([mismatch])).text

    assert text.startswith("mismatch tabular Checked Keras's weights")
    assert text.count("pass eps=0.001 Tried") == 1
    assert "src/port.py:20" in text
    assert re.search("Findings.*Waived.*dropout-rate.*Notes.*dead-layer.*Error at each step.*Layers", text)


def test_the_models_stand_side_by_side_with_both_plots(match):
    page = Page(html.render([match]))

    assert "dense Dense 109,386 kernel → weight (transposed) , bias → bias body.0 109,386 2.4e-07 1.2" in page.text
    assert [tag for tag, _ in page.tags if tag in ("svg", "polyline")] == ["svg", "svg", "polyline", "polyline"]


def test_several_pairs_share_one_page_that_needs_nothing_else(match, mismatch, error):
    source = html.render([match, mismatch, error])

    assert Page(source).text.startswith("1 matched, 1 mismatched, 1 could not be checked")
    assert "models_torch/half.py is missing" in source
    assert not re.search(r'<script|<link|src=|url\(|@import|href="(?!#)', source)


@pytest.mark.parametrize("pairs", [1, 2])
def test_names_stay_text(named, pairs):
    name = '</title></pre><b id="x">\'{{ 1 }}&amp;\x01\udc80'
    source = html.render([named(name)] * pairs)

    assert Page(source).tags == Page(html.render([named("plain")] * pairs)).tags
    assert '</title></pre><b id="x">\'{{ 1 }}&amp;\\x01\\udc80' in Page(source).text
    assert b"<b id" not in source.encode()


def test_a_notebook_gets_the_report_with_styles_that_touch_nothing_else(mismatch):
    fragment = mismatch._repr_html_()
    styles = re.sub(r"/\*.*?\*/|@media[^{]*{", "", re.search(r"(?s)<style>(.*)</style>", fragment)[1])
    selectors = ",".join(re.findall(r"([^{}]+){", styles)).split(",")

    assert Page(fragment).text == Page(html.render([mismatch])).text
    assert {selector.split()[0] for selector in selectors} == {".parity"}


def test_errors_are_plotted_against_the_floor_and_the_limit():
    multiples = [0.0, 1.0, 10.0, None, 5e4, math.inf, math.nan]
    plot = plots.errors([Layer("a", "Dense", "a", multiple=multiple) for multiple in multiples], limit=10)
    zero, one, ten, large, infinite, undefined = (y for _, y, _ in plot.marks)

    assert (zero, one, ten, infinite, undefined) == (plots.BOTTOM, plot.floor, plot.limit, plots.TOP, plots.TOP)
    assert zero > one > ten > large > infinite


def test_flat_and_diverging_losses_stay_inside_the_plot(match):
    plot = plots.losses(Curves((0.0, 0.0, 0.0), (0.0, math.inf, math.nan)))

    assert (len(plot.keras), len(plot.torch)) == (3, 1)
    assert all(plots.TOP < y < plots.BOTTOM for _, y in plot.keras + plot.torch)
    assert "Training loss" not in html.render([replace(match, training=Curves((math.nan,), (math.nan,)))])

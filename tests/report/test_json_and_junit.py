import json
import math
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from parity.report import json as json_report
from parity.report import junit
from parity.report.data import Curves


def test_json_holds_every_pair(match, mismatch, error):
    document = json.loads(json_report.render([match, mismatch, error]))

    assert document == {"schema": 1, "pairs": [match.to_dict(), mismatch.to_dict(), error.to_dict()]}
    assert document["pairs"][0]["parameters"]["torch"] == {"trainable": 109_386, "non_trainable": 0}


def test_json_stays_strict_when_numbers_are_not_finite(match):
    report = replace(match, error=math.inf, multiple=math.nan, training=Curves((1.0,), (-math.inf,)))

    [pair] = json.loads(json_report.render([report]), parse_constant=pytest.fail)["pairs"]

    assert (pair["error"], pair["multiple"], pair["training"]["torch"]) == ("Infinity", "NaN", ["-Infinity"])


def test_junit_tells_failures_from_errors(match, mismatch, error):
    [suite] = ElementTree.fromstring(junit.render([match, mismatch, error]))
    passed, failed, crashed = suite

    assert suite.attrib == {"name": "parity", "tests": "3", "failures": "1", "errors": "1"}
    assert [child.tag for child in passed] == ["system-out"]
    assert failed.attrib == {"classname": "parity", "name": "tabular", "file": "src/port.py", "line": "12"}
    assert failed.find("failure").get("type") == "norm-epsilon"
    assert "pass eps=0.001" in failed.find("failure").text
    assert crashed.find("error").get("message") == "models_torch/half.py is missing"


def test_names_stay_text(named):
    report = named('é]]></testcase>&"\x01\udc80')

    [[case]] = ElementTree.fromstring(junit.render([report]).encode())

    assert case.get("name") == r'é]]></testcase>&"\x01\udc80'
    assert json.loads(json_report.render([report]).encode())["pairs"][0]["name"] == report.name

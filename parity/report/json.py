"""Reports as strict JSON."""

import json
import math
from collections.abc import Sequence
from typing import Any

from parity.report.data import ReportData

SCHEMA = 1


def render(reports: Sequence[ReportData]) -> str:
    document = {"schema": SCHEMA, "pairs": [report.to_dict() for report in reports]}
    return json.dumps(_strict(document), indent=2, allow_nan=False) + "\n"


def _strict(value: Any) -> Any:
    """JSON has no infinity or NaN, and null means "not measured", so they become strings that `float` reads."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value

"""The result of a check, and the formats it is shown in."""

"""The text of `parity explain`."""

from textwrap import fill, indent

from parity.errors import CannotCheck
from parity.project.specs import suggestion


def explain(name: str | None) -> str:
    """One rule with its examples, or without a name a line for each rule."""
    from parity.rules.catalog import RULES

    if name is None:
        width = max(map(len, RULES))
        return "\n".join(f"{rule.name:{width}}  {rule.summary}" for rule in RULES.values())
    if name not in RULES:
        raise CannotCheck(f"There is no rule {name!r}.{suggestion(name, RULES) or ' `parity explain` lists them.'}")
    rule = RULES[name]
    examples = {"Keras": rule.keras, "PyTorch, wrong": rule.wrong, "PyTorch, right": rule.right}
    return "\n\n".join(
        [
            f"{rule.name}: {rule.summary}",
            *(fill(paragraph, 100) for paragraph in rule.explanation.strip().split("\n\n")),
            *(f"{title}:\n{indent(code.strip(), '    ')}" for title, code in examples.items() if code),
        ]
    )

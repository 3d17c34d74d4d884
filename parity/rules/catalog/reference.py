"""The catalog as Markdown: `python -m parity.rules.catalog.reference > docs/rules.md`."""

from collections.abc import Iterator

from parity.rules.catalog import IMPORTS, SECTIONS, Rule

_OPENING = f"""\
<!-- Do not edit: python -m parity.rules.catalog.reference > docs/rules.md -->
<!-- fmt:off -->

# Rules

Every finding and note has one of these names. `parity explain NAME` prints the same entry, and `--ignore NAME` or
`--ignore NAME:LAYER` waives a finding. Findings fail a check, and notes do not.

In each example the `-` lines are the mistake and the `+` lines are the fix. Variables such as `keras_model`,
`inputs` and `torch_loss` are the arguments of [`parity.check`](api.md). The tests run both versions of every
example, after these imports:

```python
{IMPORTS}```"""


def markdown() -> str:
    return "\n\n".join([_OPENING, _index(), *_sections()]) + "\n"


def _index() -> str:
    rows = (
        f"| {title} | {', '.join(f'[{rule.name}](#{rule.name})' for rule in rules)} |"
        for title, rules in SECTIONS.items()
    )
    return "\n".join(["| Section | Rules |", "|---|---|", *rows])


def _sections() -> Iterator[str]:
    for title, rules in SECTIONS.items():
        yield f"## {title}"
        for rule in rules:
            yield from _entry(rule)


def _entry(rule: Rule) -> Iterator[str]:
    yield f"### {rule.name}"
    yield f"**{rule.summary}**"
    yield rule.explanation.strip()
    if rule.keras:
        yield f"```python\n{rule.keras.strip()}\n```"
        yield f"```diff\n{rule.port.rstrip()}\n```" if rule.wrong else f"```python\n{rule.right}\n```"


if __name__ == "__main__":
    print(markdown(), end="")

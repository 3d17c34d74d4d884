"""The study's results as Markdown."""


def written(results):
    differing = [each for each in results if each.difference]
    parts = [_totals(results, differing), _by("kind", differing), _by("difference", differing), _by("model", differing)]
    return "\n\n".join([*parts, "\n".join(map(_named, filter(is_wrong, results)))])


def is_wrong(result):
    """A false match, a false alarm or a harmful fix."""
    return result.is_harmed or result.verdict == ("match" if result.difference else "mismatch")


def _totals(results, differing):
    equal = [each for each in results if not each.difference]
    rows = [
        ("Mutants that run", len(results)),
        ("Equal to the port", len(equal)),
        ("... with the weights in other places", sum(each.is_rearranged for each in equal)),
        ("... with a spare bias, which a note names", sum(each.has_spare_bias for each in equal)),
        ("... false alarms", sum(each.verdict == "mismatch" for each in equal)),
        ("... could not check", sum(each.verdict == "error" for each in equal)),
        ("Different from the port", len(differing)),
        ("... false matches", sum(each.verdict == "match" for each in differing)),
        ("... could not check", sum(each.verdict == "error" for each in differing)),
        ("... the first finding cites the mutated line", _share(differing, "is_cited_first")),
        ("... a finding cites it", _share(differing, "is_cited")),
        ("... a finding cites it, or its edit changes it", _share(differing, "is_located")),
        ("... restored to a match", _share(differing, "is_restored")),
        ("... restored to a match, and still different", sum(each.is_harmed for each in differing)),
    ]
    return _table(("", "Mutants"), rows)


def _by(field, differing):
    groups = {}
    for each in differing:
        groups.setdefault(getattr(each, field), []).append(each)
    rows = [
        (name, len(group), _share(group, "is_cited"), _share(group, "is_restored"))
        for name, group in sorted(groups.items())
    ]
    return _table((field.capitalize(), "Different", "At the line", "Restored"), rows)


def _share(results, field):
    count = sum(getattr(each, field) for each in results)
    return f"{count} ({count / max(len(results), 1):.1%})"


def _table(head, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (head, ["---"] * len(head), *rows))


def _named(result):
    outcome = "a harmful fix" if result.is_harmed else "a false match" if result.difference else "a false alarm"
    return f"- {result.model}, line {result.lines[0]}: `{result.new}` for `{result.old}` gave {outcome}"

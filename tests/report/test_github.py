import pytest
from markdown_it import MarkdownIt

from parity.errors import CannotCheck
from parity.report import github


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary.md"))
    return tmp_path / "summary.md"


def test_nothing_happens_off_github(summary, mismatch, monkeypatch, capsys):
    monkeypatch.delenv("GITHUB_ACTIONS")

    github.publish([mismatch])

    assert capsys.readouterr() == ("", "")
    assert not summary.exists()


def test_each_cause_is_annotated_once_per_line(summary, match, mismatch, error, monkeypatch, capsys):
    (summary.parent / "src").mkdir()
    monkeypatch.chdir("src")  # GitHub wants paths from the repository's root, wherever the step runs

    github.publish([match, mismatch, error])

    out, err = capsys.readouterr()
    assert out == ""
    assert [line.split("::")[1] for line in err.splitlines()] == [
        "error file=src/port.py,line=12,title=parity tabular%3A norm-epsilon",
        "error file=src/port.py,line=20,title=parity tabular%3A norm-epsilon",
        "error title=parity tabular%3A loss-reduction",
        "error title=parity half%3A could not check",
    ]
    assert "%0A  cause: Keras has epsilon=0.001" in err


def test_the_summary_is_added_to_what_is_there(summary, match, mismatch):
    summary.write_text("earlier\n")

    github.publish([match, mismatch])

    assert summary.read_text().startswith("earlier\n### parity: 1 matched, 1 mismatched\n")
    assert "pass eps=0.001" in summary.read_text()


def test_a_summary_that_cannot_be_written_is_named(summary, match):
    summary.mkdir()

    with pytest.raises(CannotCheck, match="cannot write the job summary"):
        github.publish([match])


def test_a_name_cannot_add_a_command_or_a_property(named):
    [command] = github.annotations([named("a,line=9::b%0A\r\n::warning::c")], ".")

    assert len(command.splitlines()) == 1
    assert [setting.split("=")[0] for setting in command.split("::")[1].split(",")] == ["error file", "line", "title"]
    assert "b%250A" in command


def test_a_name_is_no_markup_in_the_summary(named):
    page = MarkdownIt().render(github.summary([named("<img src=x> **b** [c](d)\n\n```\n# e")]))

    assert "&lt;img src=x&gt; **b** [c](d)" in page
    assert not [tag for tag in ("<img", "<strong", "<a ", "<h1") if tag in page]

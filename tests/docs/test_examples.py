"""The examples in README.md and docs/ are run as they are written, unless excuses.py says why one cannot be."""

import re

import pytest

from paged.cli import app
from paged.commands import SETTINGS, parse_settings
from tests.docs.examples import PAGES, ROOT, examples_of, find_examples
from tests.docs.excuses import EXCUSES, is_excused
from tests.docs.reader import RUNNABLE, Reader, expand

QUICK_PAGES = {"docs/api.md"}  # each of the others takes from 5 to 40 s, since it loads real models
EXAMPLES = [example for page in PAGES for example in examples_of(page)]


def runnable_pages():
    pages = dict.fromkeys(example.page for example in EXAMPLES if not is_excused(example))
    return [pytest.param(page, marks=() if page in QUICK_PAGES else pytest.mark.slow) for page in pages]


@pytest.mark.parametrize("page", runnable_pages())
def test_a_reader_can_follow_the_page(page, tmp_path):
    with Reader(tmp_path) as reader:
        for example in examples_of(page):
            if not is_excused(example):
                reader.follow(example)


def test_every_command_is_run_or_excused():
    commands = [example for example in EXAMPLES if example.language == "sh"]
    assert [str(each) for each in commands if each.program not in RUNNABLE and not is_excused(each)] == []


def test_every_excuse_is_still_needed():
    assert [pattern for pattern in EXCUSES if not any(re.search(pattern, each.text) for each in EXAMPLES)] == []


@pytest.mark.parametrize("example", [each for each in EXAMPLES if each.program == "paged"], ids=str)
def test_a_paged_command_parses_even_if_it_cannot_run_here(example, tmp_path, monkeypatch):
    variables, (name, *arguments) = expand(example.text, tmp_path)
    arguments = [argument for argument in arguments if argument != "FLAGS"]  # stands for the reader's own
    monkeypatch.chdir(tmp_path)
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    if name in SETTINGS:
        settings = parse_settings(name, arguments)
        from_variables = {each.removeprefix("PAGED_").lower() for each in variables if each.startswith("PAGED_")}
        assert from_variables <= settings.model_fields_set
    else:
        app.parse_args([name, *arguments], print_error=False, exit_on_error=False)


def test_the_scripts_and_make_targets_that_examples_name_exist():
    commands = "\n".join(example.text for example in EXAMPLES if example.language == "sh")
    scripts = re.findall(r"^python (\S+\.py)", commands, re.M)
    scripts += [f"{module.replace('.', '/')}.py" for module in re.findall(r"^python -m (\S+)", commands, re.M)]
    assert scripts and [script for script in scripts if not (ROOT / script).exists()] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    assert set(re.findall(r"^make ([\w-]+)", commands, re.M)) <= set(targets)


@pytest.mark.parametrize(
    ("markdown", "failure"),
    [
        ("```python\nprint(1)\n```\n```\n2\n```", "printed"),
        ("1. In a list:\n   ```sh\n   cat > a <<END\n   text\n   END\n   cat a \\\n     b\n   ```", "page.md:6"),
    ],
    ids=["wrong output", "failing command"],
)
def test_a_broken_example_is_noticed(markdown, failure, tmp_path):
    with Reader(tmp_path) as reader, pytest.raises(AssertionError, match=failure):
        for example in find_examples("page.md", markdown):
            reader.follow(example)

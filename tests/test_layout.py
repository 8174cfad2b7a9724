"""The rules of docs/architecture.md that import-linter cannot hold, since they are not about imports."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tieout

ROOT = Path(tieout.__file__).parent
OUR_TABLES = re.compile(
    r"(?<![\w\[])@\.\w|\b(from|into|update|join) tieout\.(outbox|binary_|events|pipelines|versions)|ledger\.name\b"
)
KINDS = re.compile(
    r"\b(Log|Topic|Poll)(Settings|Capture)\b|\bTriggerCapture\b|isinstance\([^)]*Settings\)|\.has_wal\b"
    r"|settings\.(capture|topic|cursor)\b|capture\W* (=|==|<>|!=|in) \(?'\w+'"
)


def code_outside(*packages):
    """Each line that is neither a comment nor a docstring."""
    for path in sorted(ROOT.rglob("*.py")):
        if path.relative_to(ROOT).parts[0] not in packages:
            tree = ast.parse(path.read_text())
            for node in ast.walk(tree):
                if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node):
                    node.body[0] = ast.Pass()
            yield from (f"{path.relative_to(ROOT)}: {line.strip()}" for line in ast.unparse(tree).splitlines())


@pytest.mark.slow
def test_only_the_store_has_sql_on_our_tables():
    assert [line for line in code_outside("store") if OUR_TABLES.search(line)] == []


@pytest.mark.slow
def test_only_capture_and_config_ask_which_kind_a_table_has():
    assert [line for line in code_outside("capture", "config") if KINDS.search(line)] == []


@pytest.mark.parametrize(
    ("rule", "line"),
    [
        (OUR_TABLES, "db.run('update @.tables set loaded = true')"),
        (OUR_TABLES, "db.value('select count(*) from tieout.events')"),
        (KINDS, "if table.settings.capture == 'poll':"),
        (KINDS, "if isinstance(settings, TriggerSettings):"),
        (KINDS, "where spec #>> '{settings,capture}' = 'wal'"),
    ],
)
def test_the_rules_catch_what_they_are_for(rule, line):
    assert rule.search(line)


def test_every_file_that_the_architecture_page_names_exists():
    page = ROOT.parents[1] / "docs/architecture.md"
    named = set(re.findall(r"`([\w/]+(?:\.py|\.sql|\.html|/))`", page.read_text()))
    assert len(named) > 30
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT.parents[1] / name).exists())] == []


def test_importing_tieout_and_its_help_load_no_driver():
    probe = (
        "import sys, tieout.cli; print(*{'psycopg', 'confluent_kafka', 'opentelemetry', 'httpx', 'rich'} & "
        "set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", probe], text=True).strip() == ""

"""The snippets of the README and the API page run, and every link in the docs leads somewhere."""

import re
import subprocess
import sys

import pytest

from tests.support.operating import report
from tests.support.workers import ROOT, SNAPSHOT_KEY, Worker

PAGES = sorted(page for folder in ("docs", "client", "server") for page in (ROOT / folder).glob("*.md"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def pair():
    flags = ["CartPole-v1", "--allow-snapshots", "--snapshot-key", SNAPSHOT_KEY]
    with Worker(*flags) as first, Worker(*flags) as second:
        yield first, second


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_snippets_run(pair, page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert len(blocks) > 1
    first, second = pair
    opened = report(first)["batches_opened"]
    workers = f"{first.address},{second.address}"
    script = tmp_path / "snippets.py"
    script.write_text("\n".join(blocks).replace("127.0.0.1:5555,127.0.0.1:5556", workers))
    monkeypatch.setenv("ZMQVEC_WORKERS", workers)
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert report(first)["batches_opened"] > opened


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *PAGES], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)]*)\)", prose)
    targets = [(page.parent / path if path else page, anchor) for path, anchor in links]
    assert [path for path, _ in targets if not path.exists()] == []
    assert [
        f"{path.name}#{anchor}" for path, anchor in targets if anchor and anchor not in anchors(path)
    ] == []


@pytest.mark.parametrize("page", ["tuning.md", "isolation.md"])
def test_the_first_example_of_a_page_runs(page):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert done.returncode == 0 and "None" not in done.stdout, done.stderr


def test_the_snapshot_example_runs(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/snapshots.md").read_text(), re.DOTALL)[1]
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "run.snapshot").exists()


@pytest.mark.parametrize("page", ["architecture.md", "snapshots.md"])
def test_source_files_that_a_page_names_exist(page):
    files = [f"/{path.relative_to(ROOT).as_posix()}" for path in (ROOT / "zmqvec").rglob("*.*")]
    named = re.findall(r"(?<!\[)`([\w/]+\.(?:py|c))`", (ROOT / "docs" / page).read_text())
    assert named
    in_package = [name for name in named if not (ROOT / name).is_file()]
    assert [name for name in in_package if not any(file.endswith(f"/{name}") for file in files)] == []

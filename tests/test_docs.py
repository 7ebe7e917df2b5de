"""The README and docs/: their links resolve, their commands exist, and their examples run.

A page's examples run in order, in one folder and one store. Small generated models stand in for
those that it names, and a Hub on loopback serves the ones that have Hub ids.
"""

import ast
import re
import shlex
import zlib
from functools import cache
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt
from typer.main import get_command

from tests.support.checkpoints import converted, write_gguf
from tests.support.command import weightprint
from tests.support.models import llama, save, tuned
from tests.support.servers import HubServer
from weightprint.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CLI = get_command(app)
SHELLS = {"sh", "bash", "shell", "console"}
# An address, an absolute path, a shell variable or a PLACEHOLDER: not something to run here.
ELSEWHERE = re.compile(r"(?!hf:)\w+://.*|[/~].*|.*\$.*|\[?[A-Z_]{3,}\W*")
NEEDS_A_SERVER = {"serve", "--prefect"}
USES_PREFECT = re.compile(
    r"import .*\b(prefect|flows|tasks|blocks)\b|from \S*(prefect|flows|tasks|blocks)"
)
MODEL_PARAMETERS = {"source", "sources", "model", "models", "a", "b", "base", "parents", "words"}
MODEL_PARAMETERS |= {"against"}
MODEL_PARAMETERS |= {"parent", "more"}
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def tokens(page):
    blocks = MarkdownIt("commonmark").enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def commands_in(text):
    """The arguments of each `weightprint` command, up to a pipe, a redirection or a comment."""
    for line in text.replace("\\\n", " ").splitlines():
        if found := re.match(r"(?:\$ |uv run |\w+=\S+ )*weightprint (.*?)(?: [|>&].*)?$", line):
            yield shlex.split(found[1], comments=True)


def flags_of(command):
    options = [*command.params, command.get_help_option(command.context_class(command))]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    return flags.union(*(re.findall(r"--\w+", option.metavar or "") for option in options))


def anchors(page):
    found = tokens(page)
    titles = (found[n + 1].content for n, token in enumerate(found) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


class StandIns:
    """Makes a model for a name the first time that an example uses it."""

    def __init__(self, hub):
        self.hub, self.made = hub, set()

    def provide(self, spec):
        name = spec.removeprefix("hf://").partition("@")[0]
        if (
            name in self.made
            or name.endswith(".bgz7")
            or name.startswith("-")
            or Path(name).exists()
        ):
            return
        self.made.add(name)
        repository = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)(?:/(.*))?", name)
        path = self.hub.folder / f"draft-{len(self.made)}" if repository else Path(name)
        self._write(name, path / (repository[2] or "") if repository else path)
        if repository:
            for revision in {"main", spec.partition("@")[2] or "main"}:
                self.hub.publish(repository[1], path, revision)

    def _write(self, name, path):
        tensors, card = llama(), None
        if name != BASE_MODEL and "base" not in name:
            tensors = tuned(tensors, seed=zlib.crc32(name.encode()))
            card = f"---\nbase_model: {BASE_MODEL}\n---\n"
            self.provide(BASE_MODEL)
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".gguf":
            heads = {"llama.attention.head_count": 4, "llama.attention.head_count_kv": 2}
            write_gguf(path, converted(tensors), keys=heads)
        elif path.suffix == ".safetensors":
            (save(path.parent, tensors) / "model.safetensors").rename(path)
        else:
            save(path, tensors, card=card)


def run_command(arguments, stand_ins):
    if NEEDS_A_SERVER & set(arguments) or any(map(ELSEWHERE.fullmatch, arguments)):
        return
    if (command := CLI.commands.get(arguments[0])) and "--help" not in arguments:
        parsed = command.make_context(arguments[0], arguments[1:]).params
        for value in filter(None, map(parsed.get, MODEL_PARAMETERS)):
            for spec in [value] if isinstance(value, str) else value:
                stand_ins.provide(spec)
        stand_ins.made.add(parsed.get("name"))
    outcome = weightprint(*arguments)
    # A stand-in need not be what `verify` expects of the real model.
    assert outcome.code in ((0, 1) if "verify" in arguments else (0,)), (arguments, outcome.err)


def run_python(code, namespace, stand_ins):
    """Of an example that needs a server or another machine, only the imports and definitions."""
    tree = ast.parse(code)
    texts = [node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)]
    texts = [text for text in texts if isinstance(text, str)]
    if USES_PREFECT.search(code) or any(re.match(r"(?!hf:)\w+://|[/~]", text) for text in texts):
        kept = ast.Import | ast.ImportFrom | ast.FunctionDef | ast.AsyncFunctionDef
        tree.body = [node for node in tree.body if isinstance(node, kept)]
    else:
        for text in filter(re.compile(r"\S+/\S+|\S+\.(gguf|safetensors)").fullmatch, texts):
            stand_ins.provide(text)
    Path("example.py").write_text(code, "utf-8")
    exec(compile(tree, "example.py", "exec"), namespace)


@each_page
def test_links_resolve(page):
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in tokens(page)]
    for target in (unquote(target) for target in targets if target and ":" not in target):
        file, _, anchor = target.partition("#")
        path = page.parent / file if file else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), target


@each_page
def test_commands_and_flags_exist(page):
    code = [t.content for t in tokens(page) if t.type == "code_inline" or t.info in SHELLS]
    for name, *arguments in (found for text in code for found in commands_in(text) if found):
        if not ELSEWHERE.fullmatch(name):
            assert name in CLI.commands or name in flags_of(CLI), name
            used = re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(arguments))
            assert set(used) <= flags_of(CLI.commands.get(name, CLI)), (name, arguments)

    known = flags_of(CLI).union(*map(flags_of, CLI.commands.values()))
    alone = {found[0] for text in code if (found := re.match(r"--[a-z][\w-]*", text))}
    of_other_programs = " ".join(text for text in code if not text.startswith("--"))
    assert [flag for flag in alone - known if flag not in of_other_programs] == []


def test_every_command_and_flag_is_documented():
    manual = " ".join(page.read_text("utf-8") for page in PAGES)
    words = {word for name, each in CLI.commands.items() for word in (name, *flags_of(each))}
    flags = {word for word in words if word in CLI.commands or word.startswith("--")}
    assert {word for word in flags - {"--help"} if word not in manual} == set()


@each_page
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (served := tmp_path / "hub").mkdir()
    with HubServer(served) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.delenv("OPENLINEAGE_URL", raising=False)
        stand_ins, namespace = StandIns(hub), {"__name__": "example"}
        for block in (token for token in tokens(page) if token.type == "fence"):
            if block.info == "python":
                run_python(block.content, namespace, stand_ins)
            elif block.info in SHELLS:
                for arguments in commands_in(block.content):
                    run_command(arguments, stand_ins)


@pytest.mark.hub
def test_the_tutorial_prints_what_it_shows_for_the_real_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "120")
    outcomes = []
    for block in (t for t in tokens(ROOT / "docs/tutorial.md") if t.type == "fence"):
        if block.info in SHELLS:
            ran = [weightprint(*arguments) for arguments in commands_in(block.content)]
            outcomes += ran
        else:
            printed = {line.rstrip() for each in ran for line in each.out.splitlines()}
            assert set(block.content.splitlines()) - {"..."} <= printed
    assert [outcome.code for outcome in outcomes] == [0, 0, 0, 0, 0, 1, 0]
    assert "SmolLM2-135M-Instruct" in Path("catalogue.html").read_text("utf-8")

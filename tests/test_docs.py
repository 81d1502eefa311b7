"""The docs name only what exists, and the tutorial works."""

import ast
import importlib
import inspect
import re
import shlex
import subprocess
import sys
from dataclasses import fields

import pytest

import common
import envs
import graphopd
import grpo
import sdar
from agent_opd import experiment, footprints, matchers
from agent_opd.command_line import parse_settings
from agent_opd.console import flag
from agent_opd.env_loading import make_env
from agent_opd.settings import Settings
from benchmarks import hint_rule, tables_csv
from lab import evaluate, play, teacher
from lab.compare import command
from lab.compare.command import split_name
from recipes import dapo, graphgpo, opd, ppo, replay, rlsd, skill_sd, vine
from tests.helpers import ROOT, SCRIPTS, make_episode, make_turn
from tests.helpers import play as play_out

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCES = [path for path in ROOT.glob("*.py") if not path.stem.startswith("test_")]
TOOLS = [*ROOT.glob("lab/**/*.py"), *ROOT.glob("benchmarks/*.py")]
SUPPORT = [path for path in ROOT.glob("agent_opd/**/[!_]*.py") if "worlds" not in path.parts]
RECIPES = list(ROOT.glob("recipes/[!_]*.py"))
WORLDS = list(ROOT.glob("agent_opd/worlds/**/*.py"))
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def read(path):
    return path.read_text(encoding="utf-8")


def imported(name):
    """Import a module by the last part of its name, as the docs call it."""
    paths = [path for path in [*SOURCES, *SUPPORT] if path.stem == name]
    path = paths[0].with_suffix("") if paths else ROOT / "agent_opd" / name
    return importlib.import_module(".".join(path.relative_to(ROOT).parts))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@each_page
def test_links_lead_somewhere(page):
    for pair in re.findall(r'\]\(([^)]+)\)|src="([^"]+)"', read(page)):
        file, _, anchor = "".join(pair).partition("#")
        if not file.startswith("https://"):
            target = page.parent / file if file else page
            assert target.exists(), file
            headings = re.findall("^#+ (.*)", read(target), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


@each_page
def test_flags_exist(page):
    classes = [
        evaluate.Evaluation,
        teacher.Check,
        play.Play,
        *(x.Settings for x in SCRIPTS),
    ]
    classes += [hint_rule.Settings]
    classes += [x.Settings for x in (dapo, graphgpo, opd, ppo, replay, rlsd, skill_sd, vine)]
    names = {field.name for cls in classes for field in fields(cls)}
    for path in TOOLS:  # tyro makes flags of a command's parameters
        for node in ast.parse(read(path)).body:
            if isinstance(node, ast.FunctionDef) and node.name in (
                "main",
                path.stem,
                path.parent.name,
            ):
                names |= {argument.arg for argument in node.args.args}
    known = {*map(flag, names), *(flag(f"no_{name}") for name in names), "--help"}
    known.add("--api-key")  # an example of a user's own setting
    known |= set(re.findall(r'add_argument\(\s*"(--\S+)"', "".join(map(read, TOOLS))))
    ours = re.sub(
        r"(bwrap|--tmpfs) .*|accelerate launch( --\S+( \d)?)*|pip install .*|#SBATCH .*",
        "",
        read(page),
    )
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", ours)) <= known


@each_page
def test_commands_parse(page):
    scripts = {f"{script.__name__}.py": script for script in SCRIPTS}
    for python, name, *flags in (words for words in commands(page) if words[1:]):
        if python == "python" and name in scripts and not {"--resume", "--help"} & set(flags):
            parse_settings(scripts[name].Settings, flags)
        elif (python, name) == ("python", "-m") and flags[0] != "venv":
            assert importlib.util.find_spec(flags[0])


@each_page
def test_functions_and_files_exist(page):
    text, modules = (
        re.sub("```.*?```", "", read(page), flags=re.DOTALL),
        {x.stem for x in SOURCES + SUPPORT},
    )
    for module, name in re.findall(r"`(\w+)\.(\w+)`", text):
        if name == "py":
            assert module in modules | {"env", "script", "staff", "trick", "hgpo", "test_methods"}
        elif module in modules and not name.startswith("json"):
            assert hasattr(imported(module), name), name
    if page.stem in modules and "## The equations" in text:
        names = re.findall(r"\| `(\w+)` \|", text.split("## The equations")[1].split("\n## ")[0])
        assert len(names) > 5 and set(names) <= set(dir(importlib.import_module(page.stem)))
    words = set(
        re.findall(
            r"\w+",
            "".join(
                [*map(read, SOURCES + SUPPORT + RECIPES + TOOLS + WORLDS), *blocks(page, "python")]
                + [read(ROOT / "tests" / "hgpo.py")]
            ),
        )
    )
    assert set(re.findall(r"`([a-z]+(?:_[a-z]+)+)[`(]", text)) <= words


def test_the_methods_pages_share_one_outline():
    pages = [ROOT / "docs" / f"{name}.md" for name in ("graphopd", "smrc_sd", "uniopsd")]
    assert len({tuple(re.findall("^## .*", read(page), re.MULTILINE)) for page in pages}) == 1


def test_the_references_names_exist():
    text = read(ROOT / "docs" / "reference.md")
    homes = [common, envs, Settings, experiment.Tools, footprints.Footprint, matchers.Match]
    homes += [x for module in (common, envs) for x in vars(module).values() if inspect.isclass(x)]
    homes += [imported(path.stem) for path in SUPPORT] + [imported("worlds"), sdar]
    known = {name for x in homes for name in [*dir(x), *getattr(x, "__annotations__", ())]}
    known |= {"agent_opd", "worlds", "vocabulary", "chat", *(path.stem for path in SUPPORT)}
    known |= {"state_dict", "load_state_dict"}  # These are torch's.
    rows = [line for line in text.splitlines() if line.startswith("|")]
    named = set(re.findall(r"`(\w+)[`(]", "\n".join(rows))) - {"None", "i", "otherwise"}
    assert len(named) > 80 and named - known == {"teacher_model"}  # that is the rule's own


def tutorial_rule():
    """Return grpo.py as the tutorial edits it."""
    code = blocks(ROOT / "docs" / "tutorial.md", "python")[0]
    text = read(ROOT / "grpo.py").replace(inspect.getsource(grpo.credit), "")
    return text.replace(inspect.getsource(grpo.Settings), code)


def test_the_tutorials_rule_is_the_one_that_the_results_measure():
    code = blocks(ROOT / "docs" / "tutorial.md", "python")[0]
    assert code in read(ROOT / "benchmarks" / "hint_rule.py")


def test_the_pages_environment_keeps_case_and_has_a_graph(tmp_path):
    code = blocks(ROOT / "docs" / "your-environment.md", "python")
    (tmp_path / "staff.py").write_text("\n".join(code[:2]))
    settings = parse_settings(graphopd.Settings, ["--env", f"{tmp_path / 'staff.py'}:KnownStaff"])
    env = make_env(settings)
    task, *_ = (task for split in ("test", "validation", "train") for task in env.tasks(split))
    update, commit = env.reference_path(task)
    assert play_out(env, task, [env.parse(update)[0], commit])[-1].won
    assert not play_out(env, task, [update.lower(), commit])[-1].won
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n;"
    for hostile in (f"ATTACH '{tmp_path}/x.db' AS x;", f"VACUUM INTO '{tmp_path}/x.db';", endless):
        assert play_out(env, task, [commit, hostile])[-1].text.startswith("Error")
    assert not (tmp_path / "x.db").exists()
    turns = [make_turn(action=action) for action in (update, "SELECT 1;", commit)]
    assert graphopd.graph_credit_of(make_episode(turns), settings).argmin() == 1
    assert settings.max_turns == 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs bash")
def test_the_results_script_makes_the_arms_of_the_csv(tmp_path, monkeypatch):
    script = ROOT / "benchmarks" / "results.sh"
    experiments = re.findall(r"\*\*`([\w-]+)`\*\*", read(ROOT / "docs" / "results.md"))
    assert set(experiments) == set(tables_csv.read(ROOT / "benchmarks" / "results.csv"))

    monkeypatch.chdir(tmp_path)
    (tmp_path / "benchmarks").symlink_to(ROOT / "benchmarks")
    echoing = 'python() { printf "%s\\t" "$@"; echo; }; source "$0"'
    printed = subprocess.check_output(["bash", "-c", echoing, script, *experiments], text=True)
    called = [line.rstrip().split("\t") for line in printed.splitlines()]

    # Each arm that the script trains is an arm of the CSV, and each of the CSV's is made.
    results = tables_csv.read(ROOT / "benchmarks" / "results.csv")
    made = {experiment: set() for experiment in experiments}
    for words in called:
        _runs, _results, experiment, *folders = words[-1].split("/")
        if words[2] == "compare":
            options, flags = command._parse([*words[3:], "--model", "tiny", "--data", "generated"])
            named = [split_name(arm) for arm in options.arms]
            made[experiment] |= {
                arm.name for arm in command.build_arms(named, flags, options.sweep)
            }
        elif folders and folders[0] in ("evaluated", "judged"):
            made[experiment].add(folders[1].removesuffix(".json"))
    assert made == {experiment: set(arms) for experiment, arms in results.items()}

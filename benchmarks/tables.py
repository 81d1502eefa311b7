"""Keep the docs' figures true to benchmarks/results.csv.

    python -m benchmarks.tables collect "workshop: runs/a" runs/tuning   store comparisons in it
    python -m benchmarks.tables show "lead workshop: GiGPO - GRPO"       print one figure
    python -m benchmarks.tables redraw                                   rewrite every figure

A page asks for a figure with two comments, and `redraw` replaces what stands between them:

    GRPO wins <!-- success workshop: GRPO -->29.6<!-- end -->% of the tasks.

The first comment holds a *request*. tables_text.py lists the kinds that there are.
"""

import argparse
import html
import json
import re
from pathlib import Path

import grpo
from agent_opd import atomic_files, console, run_config
from agent_opd.errors import InputError
from agent_opd.experiment import input_errors_exit
from agent_opd.settings import make_settings
from benchmarks import tables_csv
from benchmarks.tables_csv import CSV, Results, Run
from benchmarks.tables_text import draw, requested_rows, summarise
from lab.compare import figure
from lab.compare.command import split_name
from lab.compare.summary import Row

PROJECT = Path(__file__).resolve().parent.parent
_GAINS = Path("agent_opd", "grpo_gains.json")

_END = "<!-- end -->"
_FIGURE = re.compile(rf"<!-- (?P<request>[^<]*?) -->(?P<body>((?!<!--).)*){_END}", re.DOTALL)
_BLOCKS = ("table", "tuning", "hints", "plot")  # These stand on lines of their own.


def redrawn(project: Path) -> tuple[dict[Path, str], dict[Path, list[Row]]]:
    """Return what each text file should hold, and the arms of each plot. Nothing is written."""
    results = tables_csv.read(project / CSV)
    texts = {project / _GAINS: _grpo_gains(results)}
    plots: dict[Path, list[Row]] = {}
    for page in [project / "README.md", *sorted(project.glob("docs/*.md"))]:
        text = page.read_text(encoding="utf-8")
        figures = list(_FIGURE.finditer(text))
        if text.count("<!--") != 2 * len(figures):
            raise InputError(f"{page} has a comment without its partner. End each with {_END}.")
        for found in reversed(figures):  # So a new text does not move those that are still to come.
            try:
                body = _new_body(found, results, page, plots)
            except InputError as error:
                raise InputError(f'{page}, "{found["request"]}": {error}') from error
            text = text[: found.start("body")] + body + text[found.end("body") :]
        texts[page] = text
    return texts, plots


def _new_body(found: re.Match, results: Results, page: Path, plots: dict[Path, list[Row]]) -> str:
    """Return what belongs between a figure's two comments. If it is a plot, add it to `plots`."""
    request = found["request"]
    kind = request.partition(" ")[0]
    text = draw(request, results)

    if kind not in _BLOCKS:
        line_so_far = found.string[: found.start()].rpartition("\n")[2]
        if re.fullmatch(r"\s*([-*>] |\d+\. )*", line_so_far):
            raise InputError(
                "Markdown ignores a line that begins with a comment. Add a word first."
            )
        return text

    if kind == "plot":
        image = re.search(r'src="([^"]+\.png)" width="(\d+)"', found["body"])
        if not image:
            raise InputError('put <img src="FILE.png" width="420"> between the comments.')
        rows = requested_rows(request, results)
        if plots.setdefault((page.parent / image[1]).resolve(), rows) != rows:
            raise InputError(f"{image[1]} is also another plot's file. Rename one.")
        text = f'<img {image[0]} alt="{html.escape(text)}">'
    return f"\n\n{text}\n\n"


def _grpo_gains(results: Results) -> str:
    """List what grpo.py gains with its defaults, which a run quotes beside its own gain."""
    arms = [runs for experiment in results.values() for runs in experiment.values()]
    entries = {}
    for runs in sorted(arms, key=len):  # Of arms that are alike, the one with most seeds is kept.
        run = runs[0]
        if _is_default_grpo(run):
            settings = json.loads(run["settings"])
            (row,) = summarise({"GRPO": runs})
            entries[settings["env"]] = {
                "env": settings["env"],
                "updates": settings["updates"],
                "seeds": len(runs),
                "gain": {name: round(value, 4) for name, value in row["gain"].items()},
                "data": run["data"],
                "start": run["weights"],
            }
    return json.dumps([entries[env] for env in sorted(entries)], indent=1) + "\n"


def _is_default_grpo(run: Run) -> bool:
    if not run["command"].startswith("grpo.py "):
        return False
    settings = json.loads(run["settings"])
    defaults = vars(make_settings(grpo.Settings, env=settings["env"]))
    compared = set(settings) - {"seed", "dtype", *run_config.INCIDENTAL}
    return all(settings[name] == defaults[name] for name in compared)


def redraw(project: Path) -> None:
    texts, plots = redrawn(project)
    for file, rows in plots.items():
        with atomic_files.all_at_once(file.parent, "plot") as stage:
            figure.save(rows, stage / file.name)
    for file, text in texts.items():
        if not file.exists() or file.read_text(encoding="utf-8") != text:
            atomic_files.write_texts(file.parent, {file.name: text})
            console.say(f"Rewrote {file}")


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.tables",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("collect").add_argument("folders", nargs="+", metavar='"NAME: FOLDER"')
    commands.add_parser("show").add_argument("request")
    commands.add_parser("redraw")
    options = parser.parse_args()

    if options.command == "collect":
        folders = {}
        for argument in options.folders:
            name, folder = split_name(argument)
            name = name or Path(folder).name
            if name in folders:
                raise InputError(f'two experiments are called {name}. Use "NAME: FOLDER".')
            folders[name] = Path(folder)
        tables_csv.collect(folders, PROJECT / CSV)
        console.say(f"{CSV} now has {', '.join(folders)}.")
    elif options.command == "show":
        console.say(draw(options.request, tables_csv.read(PROJECT / CSV)))
    else:
        redraw(PROJECT)


if __name__ == "__main__":
    with input_errors_exit():
        main()

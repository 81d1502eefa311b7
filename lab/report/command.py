"""One HTML page for one or more runs: curves, diagnostics and the credit viewer."""

from types import ModuleType

from agent_opd import console
from agent_opd.worlds import InputError, user_path
from lab.files import output_file, write_text
from lab.opinions import WARM_BATCHES
from lab.report import columns, curves, page, viewer
from lab.saved_run import SavedRun
from lab.scripts import BUILT_IN, load_script, script_path


def report(
    runs: list[str],
    /,
    update: int = 1,
    episodes: int = 24,
    scripts: tuple[str, ...] = BUILT_IN,
    own_only: bool = False,
    warm_batches: int = WARM_BATCHES,
    device: str = "auto",
    out: str = "",
) -> None:
    """Write report.html in the first run: curves, diagnostics, and episodes under every method.

    Args:
        runs: run folders, finished or not. All get curves; the episodes are the first one's.
        update: whose episodes to show. Only for update 1 are the weights that sampled still there.
        episodes: the most episodes to show, the most telling first.
        scripts: the methods to ask for their credit: built-in names, or files such as my_rule.py.
        own_only: show only the credit that training logged, and load neither model nor environment.
        warm_batches: fresh batches for a method that carries state; tripled while fusion stays off.
        device: where the model runs: cpu, cuda, cuda:1, or auto.
        out: another file to write to.
    """
    if not runs:
        raise InputError("name at least one run folder: python -m lab report runs/NAME")
    if episodes < 1 or warm_batches < 0:
        raise InputError("--episodes must be above 0, and --warm-batches not negative.")
    opened = list({user_path(name).resolve(): SavedRun(name) for name in runs}.values())
    first, histories = opened[0], curves.histories(opened)
    path = output_file(out, first.path / "report.html")

    shown = columns.as_trained(opened, update)
    if shown and not own_only:
        shown += columns.computed(first, shown, _load(scripts), update, warm_batches, device)
    views = viewer.episode_views(shown, first.tokenizer(), episodes) if shown else []
    write_text(path, page.render(histories, views, update))
    console.say(f"Wrote {path}")


def _load(scripts: tuple[str, ...]) -> dict[str, ModuleType]:
    return {script_path(name).stem: load_script(name) for name in scripts}

"""What plain GRPO gained in the runs that we measured, so that a run can be set beside it.

agent_opd/grpo_gains.json holds a list. Each entry has these keys:

    command         grpo.py, with any flags of its own
    seeds           how many runs were measured
    gain            the mean, low and high of last minus first success, as in comparison.json
    data, start     the fingerprints of the tasks and the starting weights, as in config.json
    settings        the settings of one of those runs, as run_config.portable() gives them
"""

import json
from dataclasses import fields
from pathlib import Path

from agent_opd import run_config
from agent_opd.console import Record
from agent_opd.settings import Settings

FILE = Path(__file__).parent.parent / "grpo_gains.json"
# Every script has these settings, but each method may choose its own values for them.
METHOD_SETTINGS = {"divide_by_std", "invalid_penalty", "teacher_rate", "paths"}
_NOT_COMPARED = {"seed", "dtype", "preset", *METHOD_SETTINGS, *run_config.INCIDENTAL}


def measured_like(config: Record) -> Record | None:
    """Return the best GRPO that was measured on the same terms as the run of this config.json."""
    entries = json.loads(FILE.read_bytes())
    matching = [entry for entry in entries if _terms(entry) == _terms(config)]
    return max(matching, key=lambda entry: entry["gain"]["mean"], default=None)


def _terms(run: Record) -> Record:
    """Return all that two methods must share for their gains to be comparable."""
    settings = run_config.portable(run["settings"])
    terms = {"tasks": run["data"], "starting weights": run["start"]}
    for field in fields(Settings):
        if field.name not in _NOT_COMPARED:
            # A setting that is newer than an entry changes nothing while it has its default.
            terms[field.name] = settings.get(field.name, field.default)
    return terms

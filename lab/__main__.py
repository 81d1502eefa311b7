"""The lab's command line."""

import tyro

from experiment import input_errors_exit
from lab.warmstart import warmstart

if __name__ == "__main__":
    with input_errors_exit():
        tyro.extras.subcommand_cli_from_dict({"warmstart": warmstart}, prog="python -m lab")

"""Refuse what a new run would ignore: a flag that cannot act, or a loss that is never called.

A sweep over such a flag would report a null result that is false.
"""

import ast
from pathlib import Path

from agent_opd import adapters
from agent_opd.settings import Settings
from agent_opd.worlds import InputError


def refuse_unused(settings: Settings, script: Path) -> None:
    settings.refuse_unused_flags()
    if settings.adapter and settings.lora_rank != adapters.lora_rank(settings):
        settings.require_defaults("with --adapter, which has its own rank", "lora_rank")

    nodes = list(ast.walk(ast.parse(script.read_bytes())))
    functions = {node.name: node for node in nodes if isinstance(node, ast.FunctionDef)}
    if "extra_loss" in functions and "extra_loss" not in _names_in(nodes):
        raise InputError(
            f"{script.name} defines extra_loss(), but never calls it. Copy the lines that add it "
            "to the loss from main() in sdar.py."
        )
    if "credit" in functions and not _may_ask_a_teacher(functions["credit"], nodes):
        settings.require_defaults(f"in {script.name}, which asks no teacher", "teacher_rate")


def _names_in(nodes: list[ast.AST]) -> set[str]:
    return {node.id for node in nodes if isinstance(node, ast.Name)}


def _may_ask_a_teacher(credit: ast.FunctionDef, nodes: list[ast.AST]) -> bool:
    """False only if the script has no way to reach one, as in grpo.py."""
    arguments = [argument.arg for argument in credit.args.args]
    if len(arguments) != 4:  # a fifth, `tools`, holds the policy
        return True
    uses_score = arguments[1] in _names_in(nodes)
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    scores_elsewhere = attributes.count("score") > 1  # main() hands one policy.score to credit()
    return uses_score or scores_elsewhere or "teacher" in attributes

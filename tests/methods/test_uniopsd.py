"""UniOPSD's peer in the environments whose replies have no action tags."""

import pytest

import uniopsd
from agent_opd.command_line import parse_settings
from tests.helpers import make_episode, make_turn


def test_a_peers_action_in_any_form_of_reply():
    code = make_turn(reply="```python\n1\n```", action="<python>1</python>")
    junk = make_turn(action="junk", valid=False)
    answer = make_turn(reply=r"\boxed{1}", action="<answer>1</answer>", reward=1)
    group = [make_episode([code, junk, answer])]
    assert uniopsd.peer_actions(group, uniopsd.Settings()) == [code.action, answer.action]
    assert uniopsd.peer_actions(group, uniopsd.Settings(hide_answer=True)) == [code.action]


@pytest.mark.parametrize(
    "flags, decay_updates",
    [
        ("--env workshop", 27),
        ("--env workshop --updates 90", 60),
        ("--updates=0", 1),
        ("--updates 90 --decay-updates 5", 5),
        ("--preset gpu", 33),
        ("--preset paper --updates 90", 100),
    ],
)
def test_the_decay_keeps_the_papers_share_of_the_run(flags, decay_updates):
    assert parse_settings(uniopsd.Settings, flags.split()).decay_updates == decay_updates

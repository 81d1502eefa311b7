"""Reference paths. test_games.py also solves real games."""

import smrc_sd
from agent_opd.env_loading import make_env
from agent_opd.settings import make_settings
from agent_opd.worlds.alfworld.games import read_split
from agent_opd.worlds.alfworld.generator import generate_split
from agent_opd.worlds.alfworld.solver import reference_path
from tests.helpers import write_games
from tests.worlds.alfworld.alfworld_helpers import edit_game_file, wins


def test_every_generated_test_game_is_solved():
    assert sum(wins(game, reference_path(game)) for game in generate_split("test")) == 512


def test_a_walkthrough_is_used_only_if_it_wins(tmp_path):
    game_file = write_games(tmp_path, 1)[0]

    def path_given(walkthrough):
        edit_game_file(game_file, walkthrough=walkthrough)
        return reference_path(read_split(tmp_path, "train")[0])

    solution = path_given([])
    assert path_given(["look", *solution, "inventory"]) == ["look", *solution]
    assert path_given(["look", *solution[:-1]]) == solution


def test_a_student_who_obeys_the_matcher_on_a_searching_path_searches_and_wins():
    env = make_env(make_settings(smrc_sd.Settings, env="alfworld", paths="searching"))
    opened_in_vain = 0
    for task in env.tasks("validation")[:60]:
        reference = env.reference(task)
        seen = [env.reset(task)]
        actions = []
        while not seen[-1].won and len(actions) < len(reference.actions):
            (action,) = smrc_sd.match_alfworld(reference, seen, actions).candidates
            if actions and actions[-1].startswith("open") and action.startswith("go to"):
                opened_in_vain += 1
            actions.append(action)
            seen.append(env.step(action))
        assert seen[-1].won
    assert opened_in_vain > 10  # A straight path never does that.


def test_a_subclass_with_its_own_init_gets_the_paths_that_the_run_records(tmp_path):
    file = tmp_path / "house.py"
    file.write_text(
        "from envs import AlfWorld\n"
        "class House(AlfWorld):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
    )
    lengths = {}
    for paths in ("straight", "searching"):
        env = make_env(make_settings(smrc_sd.Settings, env=f"{file}:House", paths=paths))
        lengths[paths] = sum(len(env.reference(task).actions) for task in env.tasks("test")[:9])
    assert lengths["searching"] > lengths["straight"]

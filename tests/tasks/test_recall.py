import asyncio
import importlib.util
import shutil

import pytest

from abbel_cli import Clients
from abbel_cli.agent.episode import EpisodeRunner
from abbel_cli.agent.players import TeacherPlayer
from abbel_cli.core.records import task_key
from abbel_cli.runs.recipe import load_recipe
from tests.support.scripted import CharacterCounter, act, play

TASKS = ["whereabouts", "ledger", "maze"]


def taught(name, count=12, split="test", **flags):
    setup = load_recipe(name).overridden(flags).for_training()

    async def episodes():
        async with Clients() as clients:
            await (env := setup.environment()).open(clients)
            teacher = TeacherPlayer(setup.settings, CharacterCounter())
            runs = [EpisodeRunner(env, teacher, setup.settings, split, index).run() for index in range(count)]
            return await asyncio.gather(*runs)

    return asyncio.run(episodes())


@pytest.mark.parametrize(("turns", "count"), [(4, 20), (30, 10), (10_000, 1)])
@pytest.mark.parametrize("name", TASKS)
def test_the_teacher_wins_with_true_beliefs_at_any_horizon(name, turns, count):
    for episode in taught(name, count, turns=turns):
        assert episode.success and len(episode.turns) > turns // 3, episode.error
        assert all(turn.belief_correct for turn in episode.turns[:-1])


@pytest.mark.parametrize("name", TASKS)
def test_no_test_task_is_ever_trained_on(name, abbel):
    env = load_recipe(name).overridden({"turns": 4}).for_training().environment()
    train, warm, test = ({task_key(env.draw(s, n, n % 3)) for n in range(200)} for s in ("train", "warm-start", "test"))
    assert len(test) > 150 and not test & (train | warm)
    assert "broke no rule" in abbel("env", "check", name).out


def test_the_asked_person_last_moved_in_the_first_half():
    for episode in taught("whereabouts", 30, turns=10):
        asked, lines = episode.task["asked"], episode.task["lines"]
        moves = [place for place, line in enumerate(lines) if line.startswith(asked)]
        assert moves[-1] < 5 and episode.turns[-1].action in lines[moves[-1]]


@pytest.mark.parametrize(("teacher", "least", "most"), [("careless", 20, 55), ("inattentive", 40, 70)])
def test_a_flawed_teacher_is_often_wrong(teacher, least, most):
    episodes = taught("whereabouts", 100, people=6, turns=4, moved_within=1, teacher=teacher, filler=0)
    assert least < sum(episode.success for episode in episodes) < most


def test_the_ledgers_balances_follow_from_its_entries():
    for episode in taught("ledger", turns=20, passive=False):
        balances = dict.fromkeys("ABC", 0)
        for verb, first, _, second in (entry.rstrip(".").split() for entry in episode.task["entries"]):
            balances |= {first: int(second)} if verb == "Set" else {second: balances[second] + int(first)}
        assert episode.turns[-1].action == "{A} {B} {C}".format_map(balances) and max(balances.values()) <= 9


@pytest.mark.parametrize(
    ("name", "answer"), [("whereabouts", "kitchen garden office hall garage bedroom cellar attic")]
)
def test_naming_every_room_earns_nothing(name, answer):
    env = load_recipe(name).for_training().environment()
    assert play(lambda *_: act(answer), env, mode="full").reward == 0


@pytest.mark.skipif(
    not (importlib.util.find_spec("textworld_express") and shutil.which("java")), reason="needs the extra, and Java"
)
def test_textworlds_gold_paths_win_side_by_side_on_its_test_fold(abbel):
    episodes = taught("textworld", 4, game="coin", game_params="numLocations=4,includeDoors=0")
    assert [(episode.success, episode.task["fold"]) for episode in episodes] == [(True, "test")] * 4
    assert abbel("train", "textworld", "--game", "chess").refused("--game")

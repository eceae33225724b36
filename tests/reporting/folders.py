"""Run and evaluation folders, written by the real stores from episodes that are made up or scripted."""

from dataclasses import asdict

from abbel_cli.core.records import Call, Episode, Turn
from abbel_cli.evaluation.store import EvalStore, RowId
from abbel_cli.runs.fingerprint import Fingerprint
from abbel_cli.runs.folder import Run
from abbel_cli.util.hashing import derive_seed


def episode(index, reward, turns=2, mode="abbel", thought=0, **fields):
    """Every count is simple: turn t has prompts of 100 + 10t and 100 + 20t tokens, and a belief of 5t."""
    played = Episode(env="toy", mode=mode, index=index, task={"secret": index}, fixed_tokens=100, max_turns=4)
    if reward is not None:
        played.reward, played.success, played.end = reward, reward > 0, "finished"
        played.metrics = {"regret": turns}
    for number in range(1, turns + 1):
        believes = mode != "full"
        belief = {"belief": "b" * 10 * number, "belief_tokens": 5 * number} if believes else {}
        played.turns.append(Turn(action="a" * 4, observation="o" * 36, **belief))
        for kind, growth in [("action", 10), ("belief", 20)][: 1 + believes]:
            sizes = {"prompt_tokens": 100 + growth * number, "reply_tokens": 3 + thought, "reasoning_tokens": thought}
            played.calls.append(Call(kind=kind, turn=number - 1, messages=[], reply="abc", **sizes))
    return played.model_copy(update=fields)


def scored(*rewards, **options):
    return [episode(index, reward, **options) for index, reward in enumerate(rewards)]


def write_eval(folder, episodes, model="org/model", step=None, run=None, variant=None, baselines=None, **settings):
    first = episodes[0]
    cell = RowId(first.env, model, first.mode, step, run, variant or {})
    with EvalStore.open(folder) as store:
        values = {"env": first.env, "model": model, "mode": first.mode, "seed": 0, **cell.variant, **settings}
        fingerprint = Fingerprint(models={"model": values.pop("weights")} if "weights" in values else {})
        record = {"settings": values, "fingerprint": asdict(fingerprint), "baselines": baselines or {}}
        trained = Run(folder.parent.parent)
        store.begin(cell, record | ({"run": trained.info()} if run and trained.exists else {}))
        for played in episodes:
            cell.label(played)
            store.add(played)
    return folder


def write_run(folder, steps, seed=0, shared_start=False, **settings):
    """`steps` holds each checkpoint's test episodes."""
    folder.mkdir(parents=True)
    mode = next((episodes[0].mode for episodes in steps.values()), "abbel")
    values = {"env": "toy", "model": "org/model", "mode": mode, "seed": seed, **settings}
    Run(folder).describe(values, Fingerprint(models={"model": "base"}), anew=True)
    for step, episodes in steps.items():
        weights = "base" if shared_start and step == 0 else f"{derive_seed(str(folder), step)}"
        write_eval(folder / "eval" / "test", episodes, step=step, run=folder.name, weights=weights)
    return folder

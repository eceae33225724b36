"""What is kept of each step: its logs, and when one is due, its checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from abbel_cli.agent.records import Episode
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.interrupts import uninterrupted
from abbel_cli.progress import Progress
from abbel_cli.ranks.world import WORLD
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.folder import Run
from abbel_cli.runs.hooks import CheckpointHook
from abbel_cli.runs.tracking import Tracker
from abbel_cli.settings.schema import TrainSettings
from abbel_cli.training.learner import Learner

# bf16 rounding alone gives up to about 0.05.
_WORRYING_GAP = 0.2


@dataclass
class Keeper:
    run: Run
    settings: TrainSettings
    learner: Learner
    chat: ChatFormat
    hook: CheckpointHook
    tracker: Tracker
    progress: Progress
    logged: int
    """The last step whose metrics are on disk."""

    def validates(self, step: int) -> bool:
        every = self.settings.eval_every
        return bool(every and (step % every == 0 or step == self.settings.steps))

    def record(self, metrics: Mapping[str, Any], episodes: Sequence[Episode]) -> None:
        step = metrics["step"]
        due = step % self.settings.save_every == 0 or step == self.settings.steps or self.validates(step)
        with uninterrupted():
            if WORLD.leads:
                self.run.log_step(metrics, episodes)
            self.logged = step
            if due:
                self._save()
        self.tracker.log_step(metrics, episodes if due else [])
        self.progress.step(metrics)
        if metrics["grad_norm"] is None:
            self.progress.note(f"Step {step}'s gradient was not finite, so its update was skipped.")
        if (metrics["logprob_gap"] or 0) > _WORRYING_GAP and not self.settings.staleness:
            self.progress.note(
                f"Step {step}: the engine and the learner disagree (logprob_gap {metrics['logprob_gap']:.2f})."
            )

    def save_on_interrupt(self) -> None:
        """Keep the steps since the last checkpoint, unless the weights are ahead of the logs.

        Several ranks cannot: a signal stops each at another point, and saving is a collective.
        """
        if WORLD.size == 1 and self.learner.updates == self.logged > self.run.checkpoints.latest:
            self.progress.begin(f"Saving step {self.logged}")
            self._save(interim=True)

    def _save(self, interim: bool = False) -> None:
        policy = self.learner.policy
        with WORLD.led(
            lambda: self.run.checkpoints.writing(self.logged, policy.source.fingerprint(), interim)
        ) as folder:
            policy.save(folder, write=WORLD.leads)
            self.learner.optimizer.save(folder / OPTIMIZER)
            if WORLD.leads:
                self.chat.tokenizer.save_pretrained(folder)
        WORLD.on_leader(lambda: tidy(self.run, self.settings, self.hook))


def tidy(run: Run, settings: TrainSettings, hook: CheckpointHook) -> None:
    """All that follows a checkpoint. It may be repeated, so a run that was killed in between catches up."""
    checkpoints = run.checkpoints
    saved = checkpoints.steps()
    scored = {
        line["step"]: line["val_reward"] for line in run.metrics() if "val_reward" in line and line["step"] in saved
    }
    best = max(scored, key=scored.__getitem__, default=None)
    if best is not None:
        checkpoints.mark_best(best)
    checkpoints.prune(settings.keep_checkpoints, settings.keep_optimizer == "all", [best, *hook.busy])
    if checkpoints.latest in saved:
        hook.launch(checkpoints.latest)

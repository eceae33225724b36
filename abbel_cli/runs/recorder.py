"""What is kept of each step: its logs, and when one is due, its checkpoint."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from abbel_cli.core.records import Episode
from abbel_cli.core.settings import TrainSettings
from abbel_cli.engines.chat import ChatFormat
from abbel_cli.learner.learner import Learner
from abbel_cli.runs.checkpoints import OPTIMIZER
from abbel_cli.runs.folder import Run
from abbel_cli.runs.hooks import CheckpointHook
from abbel_cli.runs.monitor import TrainingMonitor
from abbel_cli.runs.tracking import Tracker
from abbel_cli.util.concurrency import in_background
from abbel_cli.util.interrupts import uninterrupted
from abbel_cli.util.progress import Progress


@dataclass
class StepRecorder:
    run: Run
    settings: TrainSettings
    learner: Learner
    chat: ChatFormat
    hook: CheckpointHook
    tracker: Tracker
    progress: Progress
    logged: int
    """The last step whose record is on disk."""

    def __post_init__(self) -> None:
        self.ranks = self.learner.policy.machine.ranks
        self._unannounced = self.ranks.on_leader(self.run.held)
        self.awaits_validation = self._unannounced is not None
        self._episodes: Sequence[Episode] = ()
        self._is_saved = False
        self._monitor = TrainingMonitor(self.progress, self.run.metrics() if self.ranks.is_leader else [])
        self._saving: Future[None] | None = None

    def record(self, metrics: dict[str, Any], episodes: Sequence[Episode]) -> None:
        """Logs a step and saves it if due. A validated one is saved first, so that a stop there loses only that."""
        step, every, last = metrics["step"], self.settings.eval_every, self.settings.steps
        self.awaits_validation = bool(every and (step % every == 0 or step == last))
        due = step % self.settings.save_every == 0 or step == last or self.awaits_validation
        if self.ranks.is_leader:
            self.run.log_step(metrics, episodes, self.awaits_validation)
        self.logged, self._unannounced, self._episodes, self._is_saved = step, metrics, episodes, due
        if due and self.ranks.size > 1:  # Collectives must come in one order on all ranks, so from one thread.
            self._save()
        elif due:  # The weights stay as they are until the next update, so this needs no copy of them.
            self._saving = in_background(self._save)

    def add_validation(self, scores: Mapping[str, Any]) -> None:
        self.finish_saving()
        self._unannounced, self.awaits_validation = self.ranks.on_leader(lambda: self.run.release(scores)), False
        self.ranks.on_leader(lambda: after_checkpoint(self.run, self.settings, self.hook))

    def announce(self) -> None:
        """Shows the recorded step, if that is still to do."""
        metrics, self._unannounced = self._unannounced, None
        if metrics is None:
            return
        episodes, self._episodes = self._episodes, ()
        self.tracker.log_step(metrics, episodes if self._is_saved else ())
        self._monitor.step(metrics, episodes)

    def finish_saving(self) -> None:
        """Waits for the checkpoint, and raises what it met. Call it before the weights change or the job ends."""
        with uninterrupted():
            saving, self._saving = self._saving, None
            if saving:
                saving.result()

    def save_on_interrupt(self) -> None:
        """Keeps the steps since the last checkpoint, unless an error left the weights ahead of the logs."""
        self.finish_saving()
        if self.learner.updates == self.logged > self.ranks.on_leader(lambda: self.run.checkpoints.latest):
            self.progress.begin(f"Saving step {self.logged}")
            self._save(interim=not self.awaits_validation)
        latest = self.run.checkpoints.latest
        self.progress.note(f"Stopped with step {latest} saved; repeat the command to continue from there.")

    def _save(self, interim: bool = False) -> None:
        policy = self.learner.policy
        with self.ranks.leader_context(
            lambda: self.run.checkpoints.writing(self.logged, policy.source.fingerprint(), interim)
        ) as folder:
            policy.save(folder, write=self.ranks.is_leader)
            self.learner.optimizer.save(folder / OPTIMIZER)
            if self.ranks.is_leader:
                self.chat.tokenizer.save_pretrained(folder)
        if not self.awaits_validation:
            self.ranks.on_leader(lambda: after_checkpoint(self.run, self.settings, self.hook))


def after_checkpoint(run: Run, settings: TrainSettings, hook: CheckpointHook) -> None:
    """Marks the best, prunes and launches hooks. It may be repeated, so a run that was killed in between catches up."""
    checkpoints = run.checkpoints
    saved = checkpoints.steps()
    scored = {
        line["step"]: line["val_reward"] for line in run.metrics() if "val_reward" in line and line["step"] in saved
    }
    best = max(scored, key=scored.__getitem__, default=None)
    if best is not None:
        checkpoints.mark_best(best)
    checkpoints.prune(settings.keep_checkpoints, settings.keep_optimizer == "all", [best, *hook.unfinished])
    for step in checkpoints.steps():
        if step == checkpoints.latest or step in hook.unfinished:
            hook.launch(step)

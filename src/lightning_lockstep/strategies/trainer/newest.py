"""Finds the newest checkpoint of a `fit` that is given `ckpt_path="last"`, or none.

Lightning looks in one place. "last" never means the file that SLURM's requeue signal has saved, and once there is such
a file, no `ckpt_path` means that one, however much was saved after it. So we look for anything that was committed
after Lightning's choice. Other runs may share the folders, so a checkpoint must show that it is this run's.
"""

import enum
import os
import posixpath
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from lightning_lockstep.checkpoint import saving
from lightning_lockstep.checkpoint.participants import all_ranks, on_first
from lightning_lockstep.checkpoint.saving import Path
from lightning_lockstep.checkpoint.storage.location import Location
from lightning_lockstep.patches import Patches
from lightning_lockstep.strategies.checkpoints import OURS

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.trainer.states import TrainerFn

    from lightning_lockstep.strategies.trainer.checkpoints import TrainerCheckpoints
    from lightning_lockstep.strategies.trainer.strategy import TrainerStrategy

_REQUEUE_NAME = re.compile(r"hpc_ckpt_\d+\.ckpt")
_NO_LAST = "there is no last checkpoint available"

# How many fits this process has begun, by SLURM's job and its number of restarts.
_fits: Counter[tuple[str, int]] = Counter()


class _Proof(enum.Enum):
    """What shows that a checkpoint is this run's."""

    NAME = enum.auto()
    FOLDER_OR_FIT = enum.auto()  # it was saved by a Trainer with our checkpoint folder, or as for FIT
    FIT = enum.auto()  # it was saved by this very fit, before SLURM restarted the job


class _FoundCheckpoint(NamedTuple):
    path: str
    proof: _Proof


def run_from_newest(trainer: "Trainer", function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run what the Trainer launches, in each rank's own process, and guide its choice of a checkpoint."""
    checkpoints = cast("TrainerStrategy", trainer.strategy)._checkpoints
    with Patches() as patches:
        for callback in checkpoints.own_savers(trainer):
            patches.wrap(callback, "_find_last_checkpoints", _find_last, callback)
        if trainer.state.fn == "fit":
            newest = _NewestCheckpoint(trainer, checkpoints)
            patches.wrap(trainer._checkpoint_connector, "_parse_ckpt_path", newest.choose)
            patches.wrap(trainer._checkpoint_connector, "resume_start", newest.open)
        return function(*args, **kwargs)


def _find_last(callback: Any, stock: Callable[["Trainer"], set[str]], trainer: "Trainer") -> set[str]:
    """Lightning would miss a checkpoint that is set aside, and take any folder of that name, by the folder's time."""
    folder = os.fspath(callback._ModelCheckpoint__resolve_ckpt_dir(trainer))
    if "://" in folder.removeprefix("file://"):
        return stock(trainer)
    saving.put_back(folder)
    finished = [path for path in sorted(stock(trainer)) if saving.saved_at(path) is not None]
    return {max(finished, key=_commit_time)} if finished else set()


class _NewestCheckpoint:
    """Serves one `fit`. Lightning chooses a path before the ranks connect, and opens it afterwards."""

    def __init__(self, trainer: "Trainer", checkpoints: "TrainerCheckpoints") -> None:
        self._trainer = trainer
        self._checkpoints = checkpoints
        self._is_left_to_us = False
        self._wants_last = False

    def choose(
        self, stock: Callable[..., Path | None], stage: "TrainerFn", asked: Path | None, **kwargs: bool
    ) -> Path | None:
        """Stands around Lightning's `_parse_ckpt_path`."""
        if asked not in (None, "last"):
            return stock(stage, asked, **kwargs)
        self._is_left_to_us = True
        self._wants_last = asked == "last"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=f".*{_NO_LAST}")  # we may yet find one
            return stock(stage, asked, **kwargs)

    def open(self, stock: Callable[..., None], checkpoint_path: Path | None = None, *args: Any, **kwargs: Any) -> None:
        """Stands around Lightning's `resume_start`."""
        is_left_to_us, self._is_left_to_us = self._is_left_to_us, False
        resumes = self._wants_last or checkpoint_path is not None
        if not is_left_to_us or not (resumes or _restarts()):
            return stock(checkpoint_path, *args, **kwargs)

        connector = self._trainer._checkpoint_connector
        doing = "Looking for the newest checkpoint"
        for path, proof in on_first(all_ranks(doing), doing, lambda: self._newest_first(checkpoint_path, resumes)):
            stock(path, *args, **kwargs)
            if self._is_this_runs(connector._loaded_checkpoint, proof):
                return None
            connector._loaded_checkpoint = {}
            self._checkpoints.forget_loaded()
            self._warn(f"{path} was saved by another run, so this one does not resume from it.")
        if self._wants_last:
            self._warn(
                f'.fit(ckpt_path="last") is set, but {_NO_LAST}. No checkpoint will be loaded. '
                "ModelCheckpoint(..., save_last=True) saves one."
            )
        return stock(None, *args, **kwargs)

    def _newest_first(self, lightnings_choice: Path | None, resumes: bool) -> list[_FoundCheckpoint]:
        candidates = [] if lightnings_choice is None else [_FoundCheckpoint(os.fspath(lightnings_choice), _Proof.NAME)]
        if resumes:
            proof = _Proof.FOLDER_OR_FIT if self._wants_last else _Proof.NAME
            saved_on_signal = _finished_in(self._trainer.default_root_dir, _REQUEUE_NAME)
            candidates += [_FoundCheckpoint(path, proof) for path in saved_on_signal]
        for callback in self._callbacks():
            extension = re.escape(callback.FILE_EXTENSION)
            if resumes:
                name = re.compile(rf"{re.escape(callback.CHECKPOINT_NAME_LAST)}(-v\d+)?{extension}")
                candidates += [_FoundCheckpoint(path, _Proof.NAME) for path in _finished_in(callback.dirpath, name)]
            if _restarts() and not callback.save_weights_only:
                periodic = _finished_in(callback.dirpath, re.compile(f".*{extension}"))
                newest = max(periodic, key=_commit_time, default=None)
                if newest is not None and newest not in dict(candidates):
                    candidates.append(_FoundCheckpoint(newest, _Proof.FIT))
        finished = [candidate for candidate in candidates if not saving.is_unfinished(candidate.path)]
        return sorted(finished, key=lambda candidate: _commit_time(candidate.path), reverse=True)

    def _is_this_runs(self, checkpoint: Mapping[str, Any], proof: _Proof) -> bool:
        if proof is _Proof.NAME:
            return True
        fit = self._checkpoints.slurm_fit
        if fit is not None and checkpoint.get(OURS, {}).get("slurm_fit") == fit:
            return "optimizer_states" in checkpoint
        states = checkpoint.get("callbacks", {}).values()
        folders = [state.get("dirpath") for state in states if isinstance(state, Mapping)]
        return proof is _Proof.FOLDER_OR_FIT and any(callback.dirpath in folders for callback in self._callbacks())

    def _callbacks(self) -> list[Any]:
        return [callback for callback in self._trainer.checkpoint_callbacks if hasattr(callback, "save_last")]

    def _warn(self, text: str) -> None:
        if self._trainer.is_global_zero:
            warnings.warn(text, stacklevel=2)


def name_slurm_fit() -> str | None:
    """Name the fit that begins, if this is a SLURM job. It gets the same name each time that the job is restarted."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        return None
    _fits[job, _restarts()] += 1
    return f"job {job}, fit {_fits[job, _restarts()]}"


def _restarts() -> int:
    """How often SLURM has requeued this job, for whatever reason."""
    return int(os.environ.get("SLURM_RESTART_COUNT") or 0)


def _finished_in(folder: Path, name: re.Pattern[str]) -> Iterator[str]:
    """The checkpoints in a folder whose names match."""
    place = Location.of(folder)
    for child in sorted(place.children() if place.is_folder() else ()):
        path = posixpath.join(folder, child)
        is_there = name.fullmatch(child) and ((place / child).is_file() or (place / child).is_folder())
        if is_there and not saving.is_unfinished(path):
            yield path


def _commit_time(path: str) -> float:
    """One that has gone meanwhile counts as the oldest."""
    return saving.saved_at(path) or 0.0

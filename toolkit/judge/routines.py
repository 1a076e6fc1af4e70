"""Picks the routine that runs a prepared model in its case's mode."""

from toolkit.backends.contract import Compiled
from toolkit.judge.modes import Backward, Forward
from toolkit.judge.prepared import PreparedModel
from toolkit.judge.training import Training

_ROUTINES: dict[str, type[Forward]] = {"forward": Forward, "backward": Backward, "train": Training}


def routine_for(prepared: PreparedModel, compiled: Compiled | None = None) -> Forward:
    return _ROUTINES[prepared.frozen.mode](prepared, compiled)

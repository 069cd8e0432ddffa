"""Optimisers, and in `schedules` their learning rates. Gradient clipping is in `nn.utils`."""

from treadle.nn.optim import schedules
from treadle.nn.optim.adam import LAMB, Adam, AdamW
from treadle.nn.optim.base import Optimizer, OptimizerGroup
from treadle.nn.optim.lbfgs import LBFGS
from treadle.nn.optim.momentum import LARS, SGD, Muon

__all__ = ["LAMB", "LARS", "LBFGS", "SGD", "Adam", "AdamW", "Muon", "Optimizer", "OptimizerGroup", "schedules"]

"""Training, as a transformation of the graph: forward, backward and the update become one task list."""

from kernelrt.training.losses import CrossEntropy, Loss, MeanSquaredError
from kernelrt.training.optimizers import SGD, AdamW, Optimizer
from kernelrt.training.trainer import Trainer

__all__ = ["SGD", "AdamW", "CrossEntropy", "Loss", "MeanSquaredError", "Optimizer", "Trainer"]

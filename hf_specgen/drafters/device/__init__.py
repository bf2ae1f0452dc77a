"""Drafting inside the CUDA graph of a round, so that the host does not wait for a drafter's steps."""

from .proposer import DeviceProposer
from .steps import DeviceSteps, Plan, Prediction, Steps

__all__ = ["DeviceProposer", "DeviceSteps", "Plan", "Prediction", "Steps"]

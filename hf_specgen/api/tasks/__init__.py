"""Problems with scored answers, for training and evaluating lossy verifiers."""

from .attempts import Attempt, attempt
from .problems import Problem, read_problems
from .rewards import Reward, resolve_reward, reward_name

__all__ = ["Attempt", "Problem", "Reward", "attempt", "read_problems", "resolve_reward", "reward_name"]

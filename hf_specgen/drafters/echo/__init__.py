from .drafter import LAYERSKIP_MARK, EchoDrafter, can_exit_early, choose_exit_layer

__all__ = ["LAYERSKIP_MARK", "EchoDrafter", "can_exit_early", "choose_exit_layer"]

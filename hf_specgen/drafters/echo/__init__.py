from .drafter import LAYERSKIP_MARK, EchoDrafter, choose_exit_layer

__all__ = ["LAYERSKIP_MARK", "EchoDrafter", "choose_exit_layer"]

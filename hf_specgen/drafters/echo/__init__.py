from .drafter import EchoDrafter, choose_exit_layer

__all__ = ["EchoDrafter", "choose_exit_layer"]

from .drafter import ASSISTANT_TYPES, AssistantDrafter

__all__ = ["ASSISTANT_TYPES", "AssistantDrafter"]

"""Text in and out: from messages to token ids, and from token ids to a reply."""

from .prompts import Prompt, Prompter, PromptTooLongError
from .reasoning import Delta, join
from .renderer import MAX_CHARACTERS
from .reply import Reply
from .tools import AnswerForm, Tool, ToolCall, find_tool

__all__ = [
    "MAX_CHARACTERS",
    "AnswerForm",
    "Delta",
    "Prompt",
    "PromptTooLongError",
    "Prompter",
    "Reply",
    "Tool",
    "ToolCall",
    "find_tool",
    "join",
]

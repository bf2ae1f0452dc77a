from types import SimpleNamespace

from transformers import LlamaConfig

from hf_specgen.api.tasks.problems import Problem, read_problems
from hf_specgen.utils.data import Example


def test_the_reference_answer_comes_after_any_tool_calls():
    messages = (("user", "a"), ("assistant", '{"name": "add"}'), ("tool", "7"), ("assistant", "It is 7."))
    tokenizer = SimpleNamespace(chat_template=None, encode=lambda text, **_: list(text.encode()))
    problems = read_problems(SimpleNamespace(config=LlamaConfig()), tokenizer, [Example("1", "", messages)], None)
    assert problems == [Problem([97], "It is 7.")]

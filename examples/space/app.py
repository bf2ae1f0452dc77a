"""Plain and speculative decoding side by side. `python app.py` serves it on this machine only."""

import os
from collections.abc import Iterator
from contextlib import closing
from typing import Any

try:
    from spaces import GPU  # before anything touches CUDA
except ImportError:  # only Spaces have it

    def GPU(duration: int) -> Any:
        return lambda handler: handler


import gradio as gr
import pictures
from comparison import (
    MOST_CHARACTERS,
    MOST_NEW_TOKENS,
    MOST_PROMPT_TOKENS,
    Comparison,
    Recording,
    encode,
    prepare,
    run_comparison,
)
from methods import METHODS, TOKENIZER

MOST_WAITING = 8
PLAIN, FAST, FIRST_METHOD = "Plain", "Speculative", next(iter(METHODS))
BUDGETS = {"Automatic": None, "4": 4, "8": 8, "16": 16, "32": 32}
PROMPTS = [
    "Write a Python function that checks whether a number is prime.",
    "Give me five tips for sleeping better.",
    "Mia has 14 marbles and wins 9 more. How many marbles does she have now?",
]
LIMITS = f"""
Up to {MOST_CHARACTERS:,} characters ({MOST_PROMPT_TOKENS} tokens) in, and {MOST_NEW_TOKENS} tokens out.
One comparison runs at a time, and up to {MOST_WAITING} more can queue.
The two sides run one after the other, so they never share cores.
On a CPU, the speed-up includes that of hf_specgen's kernels. No drafter keeps your text.
"""


def compare(prompt: str | None, name: str, budget: str, temperature: float, max_new_tokens: int) -> Iterator[tuple]:
    try:
        inputs = encode(prompt or "")
    except ValueError as error:
        raise gr.Error(str(error), print_exception=False) from None
    yield from _frames(inputs, name, BUDGETS[budget], temperature, int(max_new_tokens))


@GPU(duration=60)
def _frames(inputs: Any, name: str, *settings: Any) -> Iterator[tuple]:
    with closing(run_comparison(inputs, name, *settings)) as states:
        for state in states:
            yield _panel(PLAIN, state.plain, True), _panel(name, state.fast, state.plain.finished), *_results(state)


def _panel(title: str, recording: Recording, has_turn: bool) -> str:
    status = "getting ready" if has_turn else "waiting for its turn"
    note = f"{recording.rate:.1f} tokens/s" if recording.tokens else status
    return pictures.panel(title, note, recording.pieces())


def _results(state: Comparison) -> tuple:
    if state.speculation is None:
        return "", [], gr.Slider(visible=False), ""
    rounds = state.speculation.rounds
    trees = [_tree(one.trees[0], one.paths[0], one.tokens[0][-1]) for one in rounds]
    longest = max(range(len(rounds)), key=lambda index: len(rounds[index].paths[0]))
    speedup = state.fast.rate / state.plain.rate if state.plain.rate and state.fast.rate else None
    return (
        pictures.figures(speedup, state.speculation, state.plain.ids == state.fast.ids),
        trees,
        gr.Slider(maximum=max(len(trees), 2), value=longest + 1, visible=True),
        trees[longest],
    )


def _tree(tree: Any, path: list[int], own: int) -> str:
    labels = [TOKENIZER.decode([token]) for token in tree.tokens]
    return pictures.tree(labels, tree.parents, path, TOKENIZER.decode([own]))


def _about(name: str) -> str:
    return pictures.about(METHODS[name].about, lossy=METHODS[name].verifier is not None)


def _round(trees: list[str], number: Any) -> str:
    """The picture of one round's tree. `number` can be empty or out of range while someone is typing it."""
    number = int(number) if isinstance(number, int | float) else 1
    return trees[max(min(number, len(trees)), 1) - 1] if trees else ""


with gr.Blocks(title="hf_specgen", analytics_enabled=False) as demo:
    gr.Markdown("# hf_specgen\nThe same text, sooner: `model.generate(..., assistant_model=drafter)`")
    prompt = gr.Textbox(PROMPTS[0], label="Prompt", lines=2, max_length=MOST_CHARACTERS)
    gr.Examples(PROMPTS, prompt, cache_examples=False)
    method = gr.Radio(list(METHODS), value=FIRST_METHOD, label="Method")
    about = gr.HTML(_about(FIRST_METHOD), elem_id="about")
    with gr.Row():
        budget = gr.Dropdown(list(BUDGETS), label="Most tokens in a pass")
        temperature = gr.Slider(0, 1.5, 0, step=0.1, label="Temperature")
        length = gr.Slider(8, MOST_NEW_TOKENS, 96, step=8, label="New tokens")
    with gr.Row():
        start, stop = gr.Button("Compare", variant="primary"), gr.Button("Stop")
    with gr.Row():
        plain, fast = gr.HTML(pictures.panel(PLAIN), elem_id="plain"), gr.HTML(pictures.panel(FAST), elem_id="fast")
    figures, trees = gr.HTML(elem_id="figures"), gr.State([])
    legend = "Green tokens were drafted and accepted, grey ones were rejected, and the blue one is the model's own."
    number = gr.Slider(1, 2, step=1, label="Round", info=legend, visible=False)
    tree = gr.HTML(elem_id="tree")
    gr.Markdown(LIMITS)

    settings, shown = [prompt, method, budget, temperature, length], [plain, fast, figures, trees, number, tree]
    running = start.click(
        compare, settings, shown, concurrency_limit=1, show_progress="minimal", show_progress_on=plain
    )
    stop.click(lambda: gr.Info("Stopped.", duration=3), cancels=running)
    method.change(_about, method, about, queue=False, show_progress="hidden")
    number.input(
        _round, [trees, number], tree, queue=False, preprocess=False, show_progress="hidden", trigger_mode="always_last"
    )

if __name__ == "__main__":
    if not os.environ.get("SPACES_ZERO_GPU"):  # on ZeroGPU, only a request handler has a GPU
        prepare(FIRST_METHOD)
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    demo.queue(max_size=MOST_WAITING, api_open=False)
    demo.launch(theme=theme, css=pictures.CSS, ssr_mode=False, run_history=False)

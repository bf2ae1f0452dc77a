"""Plain and speculative decoding side by side. `python app.py` serves it on this machine only."""

from zero_gpu import ON_ZERO_GPU  # first, since ZeroGPU has to patch PyTorch before anything touches CUDA

# isort: split
import json
import logging
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gradio as gr
import limits
import pictures
from comparison import prepare
from handler import compare
from methods import METHODS
from results import PLAIN, Answer
from theme import THEME
from turns import Visitor

HERE = Path(__file__).parent
FIRST_METHOD = next(iter(METHODS))
ABOUT = {name: pictures.about(one.about, lossy=one.verifier is not None) for name, one in METHODS.items()}
EXAMPLES = {
    "Code": "Write a Python function that checks whether a number is prime.",
    "Advice": "Give me five tips for sleeping better.",
    "Math": "Mia has 14 marbles and wins 9 more. How many marbles does she have now?",
}
FILE = """def average(nums):
    if not nums:
        return None
    return sum(nums) / len(nums)


def median(nums):
    ordered = sorted(nums)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2
"""
CHANGE = "Rename the variable `middle` to `mid`."
INTRODUCTION = """
# hf_specgen
The same text, sooner. This page races plain `generate` against the same call with `assistant_model=drafter`.
"""
NOTES = f"""
The two sides run one after the other, so they never share cores. Speeds count from the first token.
On a CPU, the speculative side also gains from hf_specgen's kernels.
One comparison runs at a time, and up to {limits.MOST_WAITING} more can wait. No drafter keeps your text.
"""
# The page counts the clicks on Compare, and sends that number in place of the hidden field's value.
STOP_EARLIER = "(visitor) => { window.compared ??= 0; return [visitor, window.compared++]; }"
WITH_NUMBER = "(visitor, _, ...rest) => [visitor, window.compared ?? 0, ...rest]"
PRIVATE: dict[str, Any] = {"api_visibility": "private", "show_progress": "hidden"}


def show_comparison(*arguments: Any) -> Iterator[list[Any]]:
    """It raises nothing, since Gradio would cover the answers and the status with the word "Error"."""
    try:
        with closing(compare(*arguments)) as updates:
            for update in updates:
                yield [update.get(part.elem_id, gr.skip()) for part in parts]
    except gr.Error as error:  # from ZeroGPU, for example when the visitor's quota is used up
        gr.Warning(error.message, title=error.title, duration=None)
    except Exception:
        logging.getLogger(__name__).exception("A comparison failed")


with gr.Blocks(title="hf_specgen", analytics_enabled=False) as demo:
    gr.Markdown(INTRODUCTION)
    with gr.Tab(limits.ASK) as asking:
        prompt = gr.Textbox(
            EXAMPLES["Code"],
            label="Prompt",
            info=f"Up to {limits.MOST_CHARACTERS:,} characters. The models know English best.",
            lines=2,
            max_lines=6,
        )
        with gr.Row():
            for name, text in EXAMPLES.items():
                example = gr.Button(f"{name} example", size="sm", min_width=100)
                example.click(None, None, prompt, js=f"() => {json.dumps(text)}")
    with gr.Tab(limits.EDIT) as editing:
        file = gr.Textbox(
            FILE,
            label="File",
            info=f"Up to {limits.MOST_CHARACTERS:,} characters. It is also passed as the prediction of the answer. "
            "The answer gets room for all of it, whatever the slider below says.",
            lines=8,
            max_lines=16,
            elem_id="file",
        )
        change = gr.Textbox(CHANGE, label="Change", max_lines=1)
    tab = gr.Textbox(limits.ASK, visible=False)
    for name, panel in {limits.ASK: asking, limits.EDIT: editing}.items():
        panel.select(None, None, tab, js=f"() => {json.dumps(name)}")
    method = gr.Radio(list(METHODS), value=FIRST_METHOD, label="Method")
    about = gr.HTML(ABOUT[FIRST_METHOD], elem_id="about")
    with gr.Row():
        budget = gr.Dropdown(list(limits.BUDGETS), label="Most tokens in a round", filterable=False, min_width=240)
        temperature = gr.Slider(0, limits.HIGHEST_TEMPERATURE, 0, step=0.1, label="Temperature", min_width=240)
        length = gr.Slider(
            limits.FEWEST_NEW_TOKENS, limits.MOST_NEW_TOKENS, 96, step=8, label="New tokens", min_width=240
        )
    with gr.Row():
        start, stop = gr.Button("Compare", variant="primary", scale=3, min_width=160), gr.Button("Stop", min_width=80)
    problem = gr.HTML("", html_template='<p role="alert">${value}</p>', elem_id="problem")
    status = gr.HTML("Press Compare to start.", html_template='<p role="status">${value}</p>', elem_id="status")
    with gr.Row(elem_id="answers"):
        plain = gr.HTML(pictures.panel(Answer(PLAIN)), elem_id="plain")
        fast = gr.HTML(pictures.panel(Answer("Speculative decoding")), elem_id="fast")
    figures = gr.HTML("", elem_id="figures")
    rounds = gr.HTML("", js_on_load=(HERE / "rounds.js").read_text(), elem_id="rounds")
    gr.HTML(pictures.LEGEND)
    gr.Markdown(NOTES)

    parts = [problem, status, plain, fast, figures, rounds]
    visitor = [gr.State(Visitor()), gr.Number(0, visible=False)]
    method.change(None, method, about, js=f"(name) => ({json.dumps(ABOUT)})[name]")
    stop.click(Visitor.stop_up_to, visitor, js=WITH_NUMBER, queue=False, trigger_mode="multiple", **PRIVATE)
    starts = [start.click, prompt.submit, change.submit]
    gr.on(starts, Visitor.stop_up_to, visitor, js=STOP_EARLIER, queue=False, trigger_mode="multiple", **PRIVATE)
    gr.on(
        starts,
        show_comparison,
        [*visitor, prompt, method, budget, temperature, length, tab, file, change],
        parts,
        js=WITH_NUMBER,
        trigger_mode="always_last",  # starts as soon as this visitor's earlier comparison has stopped
        preprocess=False,  # limits.py checks the values, with clearer messages
        concurrency_limit=None,  # turns.py lets one run at a time
        **PRIVATE,
    )


def launch(**options: Any) -> None:
    if not ON_ZERO_GPU:  # there, only a request handler has a GPU
        prepare(FIRST_METHOD)
    demo.queue(api_open=False)
    demo.launch(
        theme=THEME, css_paths=HERE / "style.css", footer_links=[], ssr_mode=False, run_history=False, **options
    )


if __name__ == "__main__":
    launch()

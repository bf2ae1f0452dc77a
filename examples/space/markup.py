"""Whatever a visitor or a model wrote goes through `escaped` on its way into the page."""

import html

_TEMPLATE_MARKS = str.maketrans({mark: f"&#{ord(mark)};" for mark in "${}`\\"})  # Gradio's HTML is a template


def escaped(text: str) -> str:
    return html.escape(text).translate(_TEMPLATE_MARKS)

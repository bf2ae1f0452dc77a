"""The HTML of the answers, their figures and the legend."""

from markup import escaped
from results import Answer, Comparison, Outcome, limit_note
from trees import round_viewer

LOSSY = '<p class="lossy"><b>Lossy:</b> this method changes the text, and can make answers worse.</p>'
LEGEND = """
<div class="legend">
<p>Plain decoding writes one token in each pass of the model. In a <b>round</b> of speculative decoding, a drafter
guesses a tree of next tokens, and the model checks them all in one pass. It keeps the drafts that it agrees with,
and adds one token of its own.</p>
<ul>
<li><span class="key accepted">green</span> an accepted draft, also underlined in the finished answer</li>
<li><span class="key rejected">grey</span> a rejected draft</li>
<li><span class="key own">blue</span> the model's own token</li>
<li><span class="key root">white</span> the last token before the round</li>
<li><kbd>·</kbd> space, <kbd>↵</kbd> new line, <kbd>→</kbd> tab, <kbd>U+200D</kbd> an invisible character</li>
<li><kbd>&lt;E697&gt;</kbd> part of a character, in bytes, <kbd>&lt;|im_end|&gt;</kbd> the end of the answer</li>
</ul>
</div>
"""


def page(comparison: Comparison, message: str) -> dict[str, str]:
    outcome = comparison.outcome
    has_rounds = outcome is not None and bool(outcome.rounds)
    return {
        "problem": "",
        "status": escaped(message),
        "plain": panel(comparison.plain),
        "fast": panel(comparison.fast),
        "figures": figures(outcome) if has_rounds else "",
        "rounds": round_viewer(outcome.rounds) if has_rounds else "",
    }


def about(text: str, lossy: bool) -> str:
    return f"<p>{escaped(text)}</p>{LOSSY * lossy}"


def panel(answer: Answer) -> str:
    rate = f"{answer.rate:.1f} tokens/s" if answer.rate else ""
    spans = "".join(f'<span class="{"drafted" * drafted}">{escaped(text)}</span>' for text, drafted in answer.pieces)
    return (
        f'<section class="answer-panel"><h2>{escaped(answer.title)} <small>{rate}</small></h2>'
        f'<div class="answer" dir="auto">{spans}</div><p class="limit">{limit_note(answer)}</p></section>'
    )


def figures(outcome: Outcome) -> str:
    rounds = outcome.rounds
    accepted, drafted = sum(one.accepted for one in rounds), sum(one.drafted for one in rounds)
    shown = {
        "the two texts": "Equal" if outcome.equal else "Different",
        "tokens per round": f"{1 + accepted / len(rounds):.2f}",
        "drafts accepted": f"{accepted} of {drafted}",
    }
    cells = "".join(f"<div><b>{value}</b>{name}</div>" for name, value in shown.items())
    return f'<div class="figures">{cells}</div>{LOSSY * (not outcome.lossless)}'

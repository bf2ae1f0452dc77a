"""Model cards. Saving rewrites only the section between our markers, and keeps the rest of an existing card."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from .contents import Contents

CARD = "README.md"
_START, _END = "<!-- hf_specgen: rewritten on every save -->", "<!-- hf_specgen: end -->"
_ABOUT = {
    "retrieval": "Tables for the retrieval drafter, after Token Recycling (arXiv 2408.08696).",
    "echo": "A drafter for ECHO's dual loop (arXiv 2609.17241), in which the model's own early layers rank drafts.",
    "self": "The settings, activation statistics and tables with which a low-bit copy of the model drafts for it.",
    "mtp": "The settings and tables with which the model's own multi-token-prediction head drafts for it.",
    "dflash": "A DFlash block drafter (arXiv 2602.06036), with trees as in DDTree (arXiv 2604.12989).",
    "dels": "A local head for DeLS-Spec (arXiv 2607.07409), which corrects a DFlash drafter from left to right.",
    "eagle3": "An EAGLE-3 drafter (arXiv 2503.01840).",
    "specblock": "A SpecBlock drafter (arXiv 2605.07243), whose blocks grow from each other's slots.",
    "hspec": "An H-Spec drafter (arXiv 2609.24197), which reads the model's own keys and values.",
    "flexdraft": "A FlexDraft drafter (arXiv 2605.20022), whose mask rows draft inside the model's last layers.",
}


def read_card(folder: Path) -> bytes | None:
    """The card is kept as bytes, so that the user's text survives in any encoding."""
    try:
        return (folder / CARD).read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise OSError(
            f"Cannot read {str(folder / CARD)!r} ({error.strerror}): make it readable, or move it away."
        ) from error


def drafter_card(contents: Contents, target: str, source: str, old: bytes | None) -> bytes:
    if contents.method == "diversed":
        return _ensemble_card(contents, target, source, old)
    about = f"# A drafter for hf_specgen\n\n{_ABOUT[contents.method]} It does not change the text."
    if contents.under("documents"):
        about += " **It holds whole documents, which anyone who has its files can read.**"
    is_lone_head = set(contents.networks) == {"local_head"}
    arguments = f'"A_DFLASH_DRAFTER", local_head={json.dumps(source)}' if is_lone_head else json.dumps(source)
    return _card(about, target, _usage(target or "MODEL", arguments), contents.training, old, "hf_specgen")


def _ensemble_card(contents: Contents, target: str, source: str, old: bytes | None) -> bytes:
    about = (
        "# An ensemble head for hf_specgen\n\nA head for DIVERSED (arXiv 2604.07622), which verifies drafts against a "
        "mixture of model and drafter. **It is lossy: it changes the text.** Measure it on any task but its own."
    )
    drafter = json.dumps((contents.training or {}).get("draft_model", "DRAFTER")) + ', shape="chain", budget=8'
    return _card(about, target, _usage(target or "MODEL", drafter, source), contents.training, old, "hf_specgen")


def layerskip_card(target: str, training: dict[str, Any], old: bytes | None) -> bytes:
    about = (
        "# A model tuned for early exit\n\nFine-tuned as in LayerSkip (arXiv 2404.16710), for ECHO's dual loop in "
        "hf_specgen. **This is a changed model: it writes other text than its base, and may be worse.** "
        "The base model's licence still applies."
    )
    return _card(about, target, _usage("FOLDER_OR_HUB_ID", '"echo"'), training, old, "transformers")


def _usage(model: str, arguments: str, head: str | None = None) -> str:
    verifier = f"head = hf_specgen.EnsembleVerifier.from_pretrained({json.dumps(head)})\n" if head else ""
    return (
        "import hf_specgen\nfrom transformers import pipeline\n\n"
        f'generator = pipeline("text-generation", {json.dumps(model)})\n'
        f"drafter = hf_specgen.load_drafter(generator.model, {arguments})\n{verifier}"
        'print(generator([{"role": "user", "content": "Why is the sea salty?"}], '
        f"assistant_model=drafter{', verifier=head' if head else ''}))"
    )


def _card(
    about: str, target: str, usage: str, training: dict[str, Any] | None, old: bytes | None, library: str
) -> bytes:
    parts = [_START, about, _fenced(usage, "python")]
    if training:
        figures = training["held_out"].items()
        processes = f" by {count} processes" if (count := training.get("processes", 1)) > 1 else ""
        parts += [
            f"## Training\n\nIt was made{processes} from {training['tokens']:,} tokens of {training['text']}, with:",
            _fenced(training["command"], "sh"),
            "| On held-out text | Before | After |\n|---|---|---|\n"
            + "\n".join(f"| {name} | {pair['before']:.3f} | {pair['after']:.3f} |" for name, pair in figures),
        ]
    section = "\n\n".join([*parts, _END]).encode(errors="replace")
    if old is None:
        metadata = ModelCardData(
            library_name=library,
            base_model=target if re.fullmatch(r"[\w.-]+/[\w.-]+", target) else None,  # the Hub refuses other names
            pipeline_tag="text-generation",
            tags=["speculative-decoding", "hf_specgen"],
        )
        return f"---\n{metadata.to_yaml()}\n---\n\n".encode() + section + b"\n"
    return _with_section(old, section)


def _with_section(card: bytes, section: bytes) -> bytes:
    if b"\0" in card:  # UTF-16, for example, which added UTF-8 would make unreadable
        return card
    before, found, rest = card.partition(_START.encode())
    if found and _END.encode() in rest:
        return before + section + rest.partition(_END.encode())[2]
    card = card.replace(_START.encode(), b"")
    return card + (b"\n" if card.endswith(b"\n") else b"\n\n") + section + b"\n"


def _fenced(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.replace('<!--', '<! --')}\n{fence}"

import pytest
import tokenizers
import transformers
from tokenizers import decoders

from hf_specgen.serve.detokenizer import Detokenizer


@pytest.fixture(scope="module")
def tokenizer():
    """As Llama 2's: a space belongs to the next token, and unknown characters are spelled in bytes."""
    names = ["▁a", "▁", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({name: token for token, name in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    core = tokenizers.Tokenizer(model)
    core.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


def streamed(tokenizer, prompt, tokens):
    decoder = Detokenizer(tokenizer, tokenizer.encode(prompt), keeps_special_tokens=False)
    return "".join(map(decoder.add, tokens)) + decoder.rest()


@pytest.mark.parametrize("prompt", ["a", "a 日本", "a 😀\n"])
@pytest.mark.parametrize("answer", [" a a", "語 a"])
def test_an_answer_continues_any_prompt(tokenizer, prompt, answer):
    assert streamed(tokenizer, prompt, tokenizer.encode(answer)) == answer


def test_a_stray_byte_spoils_only_itself(tokenizer):
    tokens = tokenizer.convert_tokens_to_ids(["<0x0A>", "<0xE6>", "▁a", "▁a", "<0xE6>"])
    assert streamed(tokenizer, "", tokens) == "\n\ufffd a a\ufffd"

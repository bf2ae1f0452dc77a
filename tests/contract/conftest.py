import pytest

from ..support.oracle import DRAFTERS, Oracle


@pytest.fixture(params=DRAFTERS)
def oracle(request):
    return Oracle(request.param)


@pytest.fixture(scope="session")
def tokenizer():
    """One character for each token of the tiny models."""
    import tokenizers
    import transformers

    characters = ["<pad>", "<s>", "</s>", *(chr(code) for code in range(33, 126))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({text: token for token, text in enumerate(characters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", padding_side="left"
    )

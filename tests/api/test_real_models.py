"""Small published models, where drafts meet real text."""

from pathlib import Path

import pytest
import torch
import transformers

from hf_specgen import load_drafter

pytestmark = pytest.mark.real
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = "The old ferry left the harbour at nine, carrying two hundred passengers and eighteen cars to the island."


def load(name, auto=transformers.AutoModelForCausalLM, dtype=torch.float32):
    return auto.from_pretrained(name, dtype=dtype), transformers.AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="module")
def smol():
    model, tokenizer = load(SMOL)
    messages = [{"role": "user", "content": f"Repeat this sentence, then explain it: {STORY}"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return model, tokenizer, {**inputs, "max_new_tokens": 40}


def assert_same_and_accepted(model, drafter, least, **arguments):
    torch.manual_seed(0)
    expected = model.generate(**arguments)
    torch.manual_seed(0)
    assert torch.equal(model.generate(**arguments, assistant_model=drafter), expected)
    assert drafter.stats.accepted >= least


@pytest.mark.parametrize("budget", [None, 16])
@pytest.mark.parametrize("sample", [False, True])
@pytest.mark.slow
def test_float32_gives_the_same_tokens(smol, sample, budget):
    model, _, arguments = smol
    assert_same_and_accepted(
        model, load_drafter(model, budget=budget), 5 if budget else 0, **arguments, do_sample=sample
    )


@pytest.mark.slow
def test_the_example_networks_are_accepted(smol):
    model, tokenizer, _ = smol
    messages = [{"role": "user", "content": "How can I sleep better?"}]  # networks are poor at copying
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    arguments = {**inputs, "max_new_tokens": 40}
    dflash, head = (Path(__file__).parents[2] / "examples" / "drafters" / name for name in ("dflash", "dels"))
    assert_same_and_accepted(model, load_drafter(model, dflash, local_head=head, budget=16), 10, **arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["specblock", "hspec", "flexdraft"])
def test_the_other_example_networks_are_small_and_accepted(smol, name):
    model, tokenizer, _ = smol
    messages = [{"role": "user", "content": "How can I sleep better?"}]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    folder = Path(__file__).parents[2] / "examples" / "drafters" / name
    assert sum(file.stat().st_size for file in folder.iterdir()) < 15e6
    assert_same_and_accepted(model, load_drafter(model, folder, budget=16), 10, **inputs, max_new_tokens=40)


@pytest.mark.slow
def test_bfloat16_differs_only_at_near_ties(smol):
    exact, _, arguments = smol
    model, _ = load(SMOL, dtype=torch.bfloat16)
    output = model.generate(**arguments, assistant_model=load_drafter(model, budget=8))
    start = arguments["input_ids"].shape[1]
    logits = exact(output[:, :-1]).logits[0, start - 1 :]
    assert (logits.amax(-1) - logits.gather(1, output[0, start:, None])[:, 0]).max() < 0.5


@pytest.mark.slow
def test_gpt2_drafts_for_smollm2_again_and_again(smol):
    model, _, arguments = smol
    drafter = load_drafter(model, "openai-community/gpt2", budget=6)
    for sample in (False, True, True):
        drafter.reset()
        assert_same_and_accepted(model, drafter, 8, **arguments, do_sample=sample)


@pytest.mark.parametrize("source", ["retrieval", "google/flan-t5-small"])
@pytest.mark.slow
def test_flan_t5(source):
    model, tokenizer = load("google/flan-t5-small", transformers.AutoModelForSeq2SeqLM)
    inputs = tokenizer(f"Fix the grammar: {STORY}", return_tensors="pt")
    assert_same_and_accepted(model, load_drafter(model, source, budget=6), 5, **inputs, max_new_tokens=30)


@pytest.mark.parametrize("source", ["retrieval", "openai/whisper-tiny"])
@pytest.mark.parametrize("loudness", [0.0, 0.3])
@pytest.mark.slow
def test_whisper(source, loudness):
    model, _ = load("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq)
    seconds = torch.arange(48000) / 16000
    sound = loudness * torch.sin(900 * seconds) * torch.sin(9 * seconds)
    features = transformers.AutoFeatureExtractor.from_pretrained("openai/whisper-tiny")(
        sound.numpy(), sampling_rate=16000, return_tensors="pt"
    )
    arguments = {**features, "language": "en", "min_new_tokens": 12, "max_new_tokens": 20}
    drafter = load_drafter(model, source, budget=6)
    assert_same_and_accepted(model, drafter, 0, **arguments)
    assert_same_and_accepted(model, drafter, 5, **arguments)


@pytest.mark.slow
def test_a_model_in_eight_bits_and_float32_speculates():
    eight_bits = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", quantization_config=eight_bits, device_map="cpu"
    )
    drafter = load_drafter(model, budget=4)
    inputs = transformers.AutoTokenizer.from_pretrained(model.name_or_path)(" red green blue" * 6, return_tensors="pt")
    model.generate(**inputs, max_new_tokens=8, assistant_model=drafter)
    assert drafter.stats.accepted > 0

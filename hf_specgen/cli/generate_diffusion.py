"""Stream an answer from a masked diffusion model, with PSD. It is approximate, unless --exact is given."""

import argparse
import sys
from time import perf_counter

import torch

from ..api.diffusion import check_settings, generate_diffusion, own_mask_token
from ..diffusion.model import check_config
from ..diffusion.policies import POLICIES
from ..hf.chat import encode
from ..hf.pretrained import load_config, load_model, load_tokenizer
from .options import add_model_arguments, add_running_arguments, choose_device, count
from .printer import Printer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt")
    add_model_arguments(parser, prepacks=False)
    add_running_arguments(parser)
    add("--trust-remote-code", action="store_true", help="run the model's own code, as LLaDA and Dream need")
    add("--max-new-tokens", type=count, default=128, metavar="N", help="default: %(default)s")
    add("--depth", type=int, metavar="N", help="of the drafts; 0 is the policy alone (default: chosen each round)")
    add("--exact", action="store_true", help="accept only drafts that leave the text as the policy alone writes it")
    add("--policy", default="threshold", choices=POLICIES, help="what a step reveals (default: %(default)s)")
    add("--threshold", type=float, default=0.9, metavar="P", help="default: %(default)s")
    add("--tokens-per-step", type=count, default=2, metavar="N", help="for top-k (default: %(default)s)")
    add("--block-size", type=count, default=32, metavar="N", help="default: %(default)s")
    add("--prefix-cache", action="store_true", help="keep the keys and values before a block, which is approximate")
    add("--mask-token-id", type=int, metavar="ID", help="default: the model's or the tokenizer's")
    add("--raw", action="store_true", help="continue the text instead of using the chat template")


def run(options: argparse.Namespace) -> int:
    if not options.prompt.strip():
        raise ValueError("The prompt is empty: put some text after the options.")
    names = ("max_new_tokens", "depth", "block_size", "threshold", "policy", "tokens_per_step")
    settings = {name: getattr(options, name) for name in names}
    check_settings(**settings)
    hub, device = {"trust_remote_code": options.trust_remote_code}, choose_device(options.device)
    check_config(load_config(options.model, **hub))  # before the weights are downloaded
    model = load_model(options.model, dtype=options.dtype, device=device, masked=True, **hub)
    tokenizer = load_tokenizer(options.model, **hub)
    printer = Printer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    stats = generate_diffusion(
        model,
        torch.tensor([encode(tokenizer, [options.prompt], options.raw)]),
        mask_token_id=own_mask_token(model, tokenizer) if options.mask_token_id is None else options.mask_token_id,
        exact=options.exact,
        prefix_cache=options.prefix_cache,
        kernels=options.kernels,
        streamer=printer,
        **settings,
    ).speculation
    label = "approximate: the text can differ from the policy's own" if stats.approximate else "exact"
    print(
        f"{stats.tokens} tokens, {stats.tokens / (perf_counter() - printer.started):.1f} tokens/s, "
        f"{stats.tokens_per_pass:.2f} tokens per pass, {label}",
        file=sys.stderr,
    )
    return 0

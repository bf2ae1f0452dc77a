"""Time what the host does to prepare one flat pass of 16 sequences, each with 64 nodes after 4,096 tokens."""

import random
from statistics import median
from time import perf_counter

from transformers import LlamaConfig, LlamaForCausalLM

from hf_specgen.core.tree import Tree
from hf_specgen.runner import ModelRunner
from hf_specgen.runner.batch import Nodes
from hf_specgen.runner.flat_batch import FlatBatch

ROWS, NODES, CONTEXT, LAYERS = 16, 64, 4096, 32


def main() -> None:
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, max_position_embeddings=2 * CONTEXT, **sizes)).eval()
    batch, rng = ModelRunner.of(model).open_empty(), random.Random(0)
    assert isinstance(batch, FlatBatch)
    keys = [batch.add([1], 2 * CONTEXT) for _ in range(ROWS)]
    batch.commit(dict.fromkeys(keys, range(CONTEXT)))  # only the lengths matter here, so no context is computed
    seconds = []
    for _ in range(101):
        trees = {key: Tree.root(1) for key in keys}
        for tree in trees.values():
            while len(tree) < NODES:
                tree.add(rng.randrange(len(tree)), rng.randrange(64))
        start = perf_counter()
        batch.prepare(batch.segments({key: Nodes.all(tree) for key, tree in trees.items()}, {}))
        seconds.append(perf_counter() - start)
    print(f"{1000 * median(seconds):.2f} ms")


if __name__ == "__main__":
    main()

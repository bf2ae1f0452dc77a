"""Makes the recurrent layers of a view, its mixers, take a flat pass.

A chunk of a prompt goes to the mixer as it is, with a cache that holds that sequence's state. For the trees of all
sequences, the mixer runs its own bytecode once, in which the names of its convolution and its scan mean ours.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor
from transformers import DynamicCache, cache_utils
from transformers.activations import ACT2FN

from ...hf.placement import is_dispatched
from ...hf.versions import CACHE_NAMES
from ...utils.context import set_to
from ..rebinding import bare_forward, rebound, weakly_bound
from .states import Name, States, states_in, write_states
from .trees import ConvNodes, ScanNodes, TreeShape, convolve, scan

CONVOLVE, DELTA_RULE, MAMBA_SCAN = "causal_conv1d_forward", "torch_chunk_gated_delta_rule", "mamba2_scan_forward"
_current: ContextVar["MixerPass"] = ContextVar("mixer_pass")


@dataclass
class Row:
    """One sequence's recurrent memory."""

    states: States = field(default_factory=dict)  # after its committed tokens; empty before the first
    nodes: dict[Name, Any] = field(default_factory=dict)  # what each node that has run would write to them

    def committed(self, path: list[int], zeros: Callable[[Name], Tensor]) -> "Row":
        if not path:
            return Row(self.states)
        before = {name: self.states[name] if self.states else zeros(name) for name in self.nodes}
        return Row({name: nodes.committed(before[name], path) for name, nodes in self.nodes.items()})


class Part(NamedTuple):
    """Some tokens of one sequence in a pass: a tree's new nodes, or a chunk, which is committed at once."""

    row: Row
    tokens: slice
    shape: TreeShape | None = None


class MixerPass:
    """The state of one pass. It changes the rows that it is given."""

    def __init__(self, chunks: list[Part], trees: list[Part], kinds: States, dtype: torch.dtype) -> None:
        """`kinds` has an example of every state that the model keeps, and `dtype` is that of the scans."""
        self._chunks, self._trees, self._kinds, self._dtype = chunks, trees, kinds, dtype
        self._sizes = [part.tokens.stop - part.tokens.start for part in trees]
        self._unused = set(kinds) if trees else set()

    @contextmanager
    def running(self) -> Iterator[None]:
        with set_to(_current, self):
            yield
        if self._unused:
            raise RuntimeError("A layer keeps a state that is not one of a convolution, the delta rule or Mamba-2.")

    def mix(self, layer: int, stock: Callable[..., Tensor], on_trees: Callable[..., Tensor], states: Tensor) -> Tensor:
        """Both functions take hidden states and a cache."""
        if not self._chunks:
            return on_trees(states, None)
        outputs = [(part, self._read_chunk(layer, stock, part, states[:, part.tokens])) for part in self._chunks]
        if self._trees:
            found = on_trees(torch.cat([states[:, part.tokens] for part in self._trees], dim=1), None)
            outputs += zip(self._trees, found.split(self._sizes, dim=1), strict=True)
        return torch.cat([own for _, own in sorted(outputs, key=lambda one: one[0].tokens.start)], dim=1)

    def _read_chunk(self, layer: int, stock: Callable[..., Tensor], part: Part, states: Tensor) -> Tensor:
        own = {name: kind for name, kind in self._kinds.items() if name.layer == layer}
        cache, held = DynamicCache(), {name: part.row.states.get(name) for name in own}
        layers = {layer: cache_utils.LinearAttentionLayer(1 + max(name.number for name in own))}
        write_states(layers, {name: one.to(own[name].dtype) for name, one in held.items() if one is not None})
        cache.layers = [layers[layer]] * (layer + 1)
        output = stock(states, cache)
        part.row.states.update(states_in(layers))
        return output

    def _on_trees(self, name: Name, step: Callable[..., Any], axis: int, *inputs: Tensor) -> Tensor:
        """Gives `step` each tree's state, earlier nodes, shape, and part of the inputs."""
        self._unused.remove(name)
        outputs = []
        for part, *own in zip(self._trees, *(one.split(self._sizes, axis) for one in inputs), strict=True):
            state = part.row.states[name] if name in part.row.states else torch.zeros_like(self._kinds[name])
            output, part.row.nodes[name] = step(state, part.row.nodes.get(name), part.shape, *own)
            outputs.append(output)
        return torch.cat(outputs, axis) if len(outputs) > 1 else outputs[0]

    def convolve(
        self, conv: Any, states: Tensor, _cache: None, layer: int, activation: Any = None, state_idx: int = 0, **_: Any
    ) -> Tensor:
        if conv.dilation != (1,):
            raise RuntimeError("The convolution is dilated.")
        with align_module_device(conv, states.device):  # its weights may be offloaded
            step: Callable[..., tuple[Tensor, ConvNodes]] = partial(
                convolve, weight=conv.weight.permute(2, 1, 0).float()
            )
            outputs = self._on_trees(Name(layer, True, state_idx), step, 0, states[0].T.contiguous())
            outputs = (outputs if conv.bias is None else outputs + conv.bias).to(states.dtype)
        return (outputs if activation is None else ACT2FN[activation](outputs)).T[None]

    def delta_rule(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        queries, keys, values, gates, betas = map(self._by_head, (query, key, value, g, beta))
        if options.get("use_qk_l2norm_in_kernel"):
            queries, keys = (one * (one.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt() for one in (queries, keys))
        queries, keys = (_for_heads(one, len(values)) for one in (queries * key.shape[-1] ** -0.5, keys))

        def step(state: Tensor, earlier: Any, shape: TreeShape, *own: Tensor) -> tuple[Tensor, ScanNodes]:
            return scan(state, earlier, shape, own[0], ScanNodes(own[1], own[2], own[3], False), own[4])

        outputs = self._on_trees(Name(layer, False), step, 1, queries, keys, values, gates, betas)
        return outputs.transpose(0, 1)[None].to(query.dtype).contiguous(), None

    def mamba_scan(
        self, mixer: Any, states: Tensor, b: Tensor, c: Tensor, dt: Tensor, _cache: None, **_: Any
    ) -> Tensor:
        inputs = self._by_head(states.unflatten(-1, (mixer.num_heads, -1)))
        keys, queries = (
            _for_heads(self._by_head(one.unflatten(-1, (mixer.n_groups, -1))), len(inputs)) for one in (b, c)
        )
        # As in a plain decoding step, which does not clamp them to `time_step_limit`.
        steps = self._by_head(torch.nn.functional.softplus(dt + mixer.dt_bias.to(dt.dtype)))
        gates = steps * -mixer.A_log.float().exp()[:, None]

        def step(state: Tensor, earlier: Any, shape: TreeShape, *own: Tensor) -> tuple[Tensor, ScanNodes]:
            return scan(state, earlier, shape, own[0], ScanNodes(own[1], own[2], own[3], True), None)

        outputs = self._on_trees(Name(mixer.layer_idx, False), step, 1, queries, keys, inputs * steps[..., None], gates)
        return (outputs + inputs * mixer.D[:, None, None]).transpose(0, 1).flatten(1)[None].to(states.dtype)

    def _by_head(self, tensor: Tensor) -> Tensor:
        """From [1, tokens, heads, ...] to [heads, tokens, ...]."""
        return tensor[0].transpose(0, 1).to(self._dtype, memory_format=torch.contiguous_format)


def _for_heads(grouped: Tensor, heads: int) -> Tensor:
    return grouped if len(grouped) == heads else grouped.repeat_interleave(heads // len(grouped), dim=0)


def bind_mixers(view: Any) -> None:
    for module in view.modules():
        forward = bare_forward(module, "transformers.integrations.accelerate")
        if forward is None or CONVOLVE not in forward.__code__.co_names or not hasattr(module, "layer_idx"):
            continue
        names: Mapping[str, Any] = {
            CONVOLVE: partial(_in_pass, MixerPass.convolve),
            DELTA_RULE: partial(_in_pass, MixerPass.delta_rule, layer=module.layer_idx),
            MAMBA_SCAN: partial(_in_pass, MixerPass.mamba_scan),
        }
        ours = partial(_forward, rebound(forward, names), inspect.signature(forward))
        vars(module)["_old_forward" if is_dispatched(module) else "forward"] = weakly_bound(ours, module)


def _in_pass(method: Callable[..., Any], *args: Any, layer: int | None = None, **kwargs: Any) -> Any:
    return method(_current.get(), *([] if layer is None else [layer]), *args, **kwargs)


def _forward(
    on_trees: Callable[..., Tensor], signature: inspect.Signature, mixer: Any, *args: Any, **kwargs: Any
) -> Any:
    """The mask is left out, since a flat pass has no padding."""
    given = signature.bind(mixer, *args, **kwargs).arguments

    def call(forward: Callable[..., Tensor], states: Tensor, cache: Any) -> Tensor:
        return forward(mixer, states, **{CACHE_NAMES[0]: cache})

    stock = partial(call, type(mixer).forward)
    return _current.get().mix(mixer.layer_idx, stock, partial(call, on_trees), given["hidden_states"])

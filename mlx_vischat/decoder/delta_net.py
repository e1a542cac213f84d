"""Qwen3.5's recurrent layer, the gated delta net. It ignores positions and spans."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_vischat.decoder.config import DecoderConfig, DeltaNetConfig
from mlx_vischat.decoder.layout import Layout
from mlx_vischat.decoder.segment import Branches
from mlx_vischat.decoder.state import Recurrence, take_sequences
from mlx_vischat.kernels.module import Module
from mlx_vischat.kernels.specs import Array, DeltaRule, DeltaState
from mlx_vischat.layers import JoinedLinear, Linear
from mlx_vischat.weights.loader import Weights


class DeltaNet(Module):
    """As `Attention`, but `qkv` also gives the output gate, beta and alpha."""

    def __init__(
        self, weights: Weights, config: DecoderConfig, layer: DeltaNetConfig, index: int
    ) -> None:
        super().__init__()
        block, heads, size = f"blk.{index}", layer.value_heads, layer.head_size
        self.kernels = weights.kernels

        def stored(fused: str, apart: dict[str, int]) -> dict[str, int]:
            if f"{block}.{fused}.weight" in weights:
                return {f"{block}.{fused}": sum(apart.values())}
            return {f"{block}.{name}": outputs for name, outputs in apart.items()}

        outputs = stored("attn_qkv_gate", {"attn_qkv": layer.channels, "attn_gate": heads * size})
        outputs |= stored("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})
        sizes = (layer.channels, heads * size, heads, heads)
        self.qkv = JoinedLinear(weights, outputs, config.width, sizes)
        self.output = Linear(weights, f"{block}.ssm_out", config.width, heads * size)
        taps = weights.tensor(f"{block}.ssm_conv1d.weight", (layer.channels, layer.taps)).floats()
        self.ssm = DeltaRule(
            key_heads=layer.key_heads,
            value_heads=heads,
            size=size,
            eps=config.eps,
            conv1d=weights.constant(np.ascontiguousarray(taps.T), mx.float32),
            # The converter has already taken -exp() of the checkpoint's A_log.
            a=weights.array(f"{block}.ssm_a", (heads,), mx.float32),
            dt_bias=weights.array(f"{block}.ssm_dt.bias", (heads,), mx.float32),
            norm=weights.array(f"{block}.ssm_norm.weight", (size,), mx.float32),
        )

    def empty_state(self) -> Recurrence:
        return Recurrence(self.kernels)

    def __call__(self, projected: Sequence[Array], layout: Layout, states: Sequence[Any]) -> Array:
        mixed = []
        for group, own in zip(layout.groups, states, strict=True):
            rows = projected
            if len(layout.groups) > 1:
                rows = [x[group.start : group.stop] for x in projected]
            before = Recurrence.read(own, group.lengths)
            if (branches := group.segments[0].branches) is not None:
                mixed.append(self._along_branches(rows, branches, before))
                continue
            y, after = self.kernels.delta_rule(rows, self.ssm, len(own), before)
            replay = partial(self._replay, rows, before) if group.segments[0].has_draft else None
            Recurrence.stage(own, group.lengths, group.staged, after, replay)
            mixed.append(y)
        return mixed[0] if len(mixed) == 1 else self.kernels.xp.concatenate(mixed)

    def _replay(
        self, projected: Sequence[Array], before: DeltaState | None, rows: int
    ) -> DeltaState:
        return self.kernels.delta_rule([x[:rows] for x in projected], self.ssm, 1, before)[1]

    def _along_branches(
        self, projected: Sequence[Array], branches: Branches, root: DeltaState | None
    ) -> Array:
        """Each chain goes on from its parent's state. Depth first, so few states exist at once."""
        xp, outputs, order = self.kernels.xp, [], []
        waiting = [(call, root) for call in branches.chains]
        while waiting:
            call, before = waiting.pop()
            rows = [row for chain in call.rows for row in chain]
            index = xp.array(rows)
            y, after = self.kernels.delta_rule(
                [xp.take(x, index, axis=0) for x in projected],
                self.ssm,
                len(call.rows),
                None if before is None else take_sequences(self.kernels, before, call.sources),
            )
            outputs.append(y)
            order += rows
            waiting += [(next_call, after) for next_call in call.next_calls]
        return xp.take(xp.concatenate(outputs), xp.array(np.argsort(order)), axis=0)

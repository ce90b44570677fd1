"""The `Backend` for processors: each call becomes steps, which a pool of threads runs."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from noria.base.progress import Progress, silent
from noria.base.units import round_up
from noria.formats.families import Activation
from noria.formats.tensor_types import EXL2
from noria.kernels.cpu import (
    adapters,
    attention,
    delta_net,
    elementwise,
    head_products,
    lookup,
    operands,
    products,
    rope,
)
from noria.kernels.cpu.expert_batch import ExpertBatch
from noria.kernels.cpu.experts import ExpertSteps, NativeExperts
from noria.kernels.cpu.jit.compiler import Compiler, Kernel
from noria.kernels.cpu.jit.pool import Pool
from noria.kernels.cpu.jit.targets import Target, host_targets
from noria.kernels.cpu.jit.vectors import CACHE_LINE_BYTES
from noria.kernels.cpu.qwen4 import CpuQwen4
from noria.kernels.cpu.scratch import GROUP, all_operand_bytes, operand_bytes, widest_operand
from noria.kernels.interface import (
    Addends,
    Attention,
    ExpertJob,
    ExpertKind,
    Limits,
    Matrix,
    Recurrence,
    Rows,
)

if TYPE_CHECKING:
    from torch import Tensor

_FLOAT_BYTES = 4


class CpuOperand(NamedTuple):
    """The shape of what the back end's scratch memory holds."""

    rows: int
    width: int


class CpuBackend:
    """The `Backend` for the CPU. It compiles each kernel on first use."""

    device_router = tree_kernels = None

    def __init__(
        self,
        limits: Limits,
        threads: int,
        progress: Progress = silent,
        *,
        target: Target | None = None,
    ) -> None:
        self._limits = limits
        compiler = Compiler(target or host_targets()[0], progress)
        self._compiler, self._kernel = compiler, compiler.kernel
        self._pool = Pool(compiler, threads)
        self._submit: Callable[[bytes], None] = self._pool.run
        # `capture` replaces `_submit`, so it is looked up at each call.
        self.qwen4 = CpuQwen4(compiler, lambda step: self._submit(step))
        coded_bytes, float_bytes = operand_bytes(limits)
        self._scratch = np.empty(all_operand_bytes(limits) + CACHE_LINE_BYTES, np.uint8)
        self._coded = round_up(self._scratch.ctypes.data, CACHE_LINE_BYTES)
        self._floats = self._coded + coded_bytes
        self._to_permuted = coded_bytes + float_bytes
        """From either form of the operand to the same in its permuted copy."""
        self._expert_steps = ExpertSteps(compiler, limits, self._coded, self._floats)

    def lookup(self, table: Matrix, ids: "Tensor", scale: float, out: "Tensor") -> None:
        step = self._kernel(lookup.lookup, table.type).step(
            ids.shape[0],
            table=table.data.data_ptr(),
            row_bytes=table.type.row_step(table.inputs),
            outputs=table.outputs,
            inputs=table.inputs,
            ids=ids.data_ptr(),
            scale=scale * table.scale,
            out=out.data_ptr(),
            stride=out.stride(0),
        )
        self._submit(step)

    def operand(self, x: "Tensor") -> CpuOperand:
        return self._prepare(self._kernel(operands.plain), x, x.shape[1])

    def normed(
        self, x: "Tensor", weight: "Tensor", epsilon: float, out: "Tensor | None" = None
    ) -> CpuOperand:
        if out is not None:
            self.norm(x, weight, epsilon, out)
            return self.operand(out)
        kernel = self._kernel(operands.normed)
        return self._prepare(kernel, x, x.shape[1], weight=weight.data_ptr(), epsilon=epsilon)

    def weighted(self, x: "Tensor", table: "Tensor", choices: "Tensor") -> CpuOperand:
        self._for_each_row(adapters.weigh, x, table=table.data_ptr(), choices=choices.data_ptr())
        return self.operand(x)

    def gated(self, gate_up: "Tensor", activation: Activation) -> CpuOperand:
        kernel = self._kernel(operands.gated, activation)
        return self._prepare(kernel, gate_up, gate_up.shape[1] // 2)

    def attend(self, qkv: "Tensor", rows: Rows, layer: Attention) -> None:
        count, layout = qkv.shape[0], layer.layout
        if layer.norms:
            *weights, epsilon = layer.norms
            ends = [
                heads * layout.head_dim for heads in (layer.heads, layer.heads + layout.kv_heads)
            ]
            for part, weight in zip(qkv.tensor_split(ends, 1), weights, strict=False):
                self.norm(part, weight, epsilon, part)
        bundle = attention.bundle_heads(layer.heads, layout.kv_heads)
        paging = {
            "qkv": qkv.data_ptr(),
            "stride": qkv.stride(0),
            "heads": layer.heads,
            "cache": layer.cache.data_ptr(),
            "page_stride": layer.cache.stride(0),
            "positions": rows.positions.data_ptr(),
            "owners": rows.owners.data_ptr(),
            "segments": rows.segments.data_ptr(),
            "tables": rows.tables.data_ptr(),
            "table_stride": rows.tables.stride(0),
        }
        store = self._kernel(rope.rotate_and_store, layer.written, layer.adjacent).step(
            count,
            frequencies=layer.frequencies.data_ptr(),
            pairs=layer.frequencies.shape[0],
            magnitude=layer.magnitude,
            **paging,
        )
        has_sinks, selected = layer.sinks is not None, layer.selected
        attend = self._kernel(
            attention.attend, layout, bundle, has_sinks, selected is not None
        ).step(
            count * layer.heads // bundle,
            rows=count,
            ancestry=rows.ancestry.data_ptr(),
            ancestry_stride=rows.ancestry.stride(0),
            window=layer.window,
            scale=layer.scale,
            sinks=0 if layer.sinks is None else layer.sinks.data_ptr(),
            selected=0 if selected is None else selected.data_ptr(),
            selected_stride=0 if selected is None else selected.stride(0),
            **paging,
        )
        self._submit(store + attend)

    def attended(
        self, qkv: "Tensor", rows: Rows, layer: Attention, gates: "Tensor | None" = None
    ) -> CpuOperand:
        count, layout = qkv.shape[0], layer.layout
        self.attend(qkv, rows, layer)
        if gates is not None:
            step = self._kernel(elementwise.gate_heads).step(
                count,
                x=qkv.data_ptr(),
                stride=qkv.stride(0),
                heads=layer.heads,
                width=layout.head_dim,
                gates=gates.data_ptr(),
                gate_stride=gates.stride(0),
            )
            self._submit(step)
        return self._prepare(self._kernel(operands.plain), qkv, layer.heads * layout.head_dim)

    def multiply_heads(self, x: "Tensor", weights: "Tensor", out: "Tensor") -> None:
        (heads, outputs, inputs), is_transposed = weights.shape, weights.stride(2) != 1
        step = self._kernel(head_products.multiply_heads, is_transposed).step(
            heads * x.shape[0],
            rows=x.shape[0],
            outputs=outputs,
            inputs=inputs,
            x=x.data_ptr(),
            x_row=x.stride(0),
            x_head=x.stride(1),
            weights=weights.data_ptr(),
            weights_head=weights.stride(0),
            out=out.data_ptr(),
            out_row=out.stride(0),
            out_head=out.stride(1),
        )
        self._submit(step)

    def recurrent(self, x: "Tensor", rows: Rows, recurrence: Recurrence, layer: int) -> CpuOperand:
        self._submit(
            delta_net.pass_steps(self._compiler, x.data_ptr(), x.stride(0), rows, recurrence, layer)
        )
        shape = recurrence.shape
        return self.operand(x[:, shape.result_start : shape.result_start + shape.values])

    def replay(self, recurrence: Recurrence, slot: int, log_row: int, depth: int) -> None:
        self._submit(delta_net.replay_step(self._compiler, recurrence, slot, log_row))

    def multiply(
        self,
        x: CpuOperand,
        matrices: Sequence[Matrix],
        out: "Tensor",
        *,
        scale: float = 1.0,
        add: bool = False,
    ) -> None:
        steps, column, permuted_for = b"", 0, b""
        for data, kind, outputs, inputs, own_scale, order in matrices:
            if inputs != x.width:
                raise ValueError(f"A matrix of {inputs} inputs cannot take rows of {x.width}.")
            if kind == EXL2 and not (order and order == permuted_for):
                steps, permuted_for = steps + self._permuting(x, data), order
            step, units = products.product_step(self._compiler, kind, x.rows == 1, outputs)
            steps += step(
                units,
                weights=data.data_ptr(),
                row_bytes=kind.row_step(inputs),
                outputs=outputs,
                inputs=inputs,
                coded=self._coded + self._to_permuted * (kind == EXL2),
                floats=self._floats,
                rows=x.rows,
                out=out.data_ptr() + column * _FLOAT_BYTES,
                stride=out.stride(0),
                scale=scale * own_scale,
                factor=products.NO_FACTOR,
                add=add,
            )
            column += outputs
        if out.shape[0] < x.rows or out.shape[1] < column:
            raise ValueError(f"{x.rows} x {column} results do not fit in {tuple(out.shape)}.")
        self._submit(steps)

    def norm(
        self, x: "Tensor", weight: "Tensor", epsilon: float, out: "Tensor", step: int = 1
    ) -> None:
        call = self._kernel(elementwise.norm).step(
            x.shape[0],
            x=x.data_ptr(),
            stride=x.stride(0),
            runs=x.shape[1] // weight.shape[0] // step,
            step=step,
            weight=weight.data_ptr(),
            width=weight.shape[0],
            epsilon=epsilon,
            out=out.data_ptr(),
            out_stride=out.stride(0),
        )
        self._submit(call)

    def gate_rows(self, x: "Tensor", inputs: "Tensor", weight: "Tensor") -> None:
        step = self._kernel(elementwise.gate_rows).step(
            x.shape[0],
            x=x.data_ptr(),
            stride=x.stride(0),
            width=x.shape[1],
            inputs=inputs.data_ptr(),
            input_stride=inputs.stride(0),
            input_width=inputs.shape[1],
            weight=weight.data_ptr(),
        )
        self._submit(step)

    def add(self, x: "Tensor", other: "Tensor", scale: float = 1.0) -> None:
        step = self._kernel(elementwise.add).step(
            x.shape[0],
            x=x.data_ptr(),
            stride=x.stride(0),
            other=other.data_ptr(),
            other_stride=other.stride(0) if other.shape == x.shape else 0,
            width=x.shape[1],
            scale=scale,
        )
        self._submit(step)

    def scale(self, x: "Tensor", factor: float, out: "Tensor") -> None:
        into = {"out": out.data_ptr(), "out_stride": out.stride(0)}
        self._for_each_row(elementwise.scale, x, factor=factor, **into)

    def scale_by_position(self, x: "Tensor", positions: "Tensor", beta: float, period: int) -> None:
        write = elementwise.scale_by_position
        self._for_each_row(write, x, positions=positions.data_ptr(), beta=beta, period=period)

    def soft_cap(self, x: "Tensor", cap: float) -> None:
        self._for_each_row(elementwise.soft_cap, x, cap=cap)

    def experts(
        self,
        x: "Tensor",
        sources: NDArray[np.int64],
        jobs: Sequence[ExpertJob],
        kind: ExpertKind,
        gate_up: "Tensor",
        addends: Addends | None = None,
    ) -> None:
        self._submit(self._expert_steps.steps(x, sources, jobs, kind, gate_up))
        if not addends:
            return
        x, (rows, addresses, weights) = addends.into, map(np.ascontiguousarray, addends[1:])
        step = self._kernel(elementwise.combine).step(
            len(rows),
            x=x.data_ptr(),
            stride=x.stride(0),
            width=x.shape[1],
            rows=rows.ctypes.data,
            addresses=addresses.ctypes.data,
            weights=weights.ctypes.data,
            count=len(rows),
        )
        self._submit(step)

    def native_experts(
        self, x: "Tensor", kinds: Sequence[ExpertKind], gate_up: "Tensor", biases: "Tensor | None"
    ) -> NativeExperts:
        """Describe `experts` on the rows `x` for native code, for layers of these kinds."""
        steps = {kind: self._expert_steps.templates(x, kind, gate_up) for kind in set(kinds)}
        templates = [steps[kind] for kind in kinds]
        return NativeExperts(self._pool.addresses, templates, x, biases, (self, gate_up))

    def expert_batch(self, x: "Tensor", kinds: Sequence[ExpertKind]) -> ExpertBatch:
        """Make a batch in which native code takes runs of the rows `x` through experts."""
        return ExpertBatch(self._compiler, self._pool, x, kinds)

    def shared(self, count: int) -> "Tensor":
        import torch

        return torch.empty(count)

    def wait(self, copy: "tuple[Tensor, Tensor] | None" = None) -> None:
        if copy:
            copy[0].copy_(copy[1])

    def capture(self, work: Callable[[], None], *, torch_ops: bool = False) -> Callable[[], None]:
        if torch_ops:
            return work
        recorded: list[bytes] = []
        submit, self._submit = self._submit, recorded.append
        try:
            work()
        finally:
            self._submit = submit
        steps = b"".join(recorded)
        return lambda: self._submit(steps)

    def close(self) -> None:
        self._pool.close()

    def _for_each_row(self, write: Callable[..., None], x: "Tensor", **more: float) -> None:
        rows = {"x": x.data_ptr(), "stride": x.stride(0), "width": x.shape[1]}
        self._submit(self._kernel(write).step(x.shape[0], **rows, **more))

    def _permuting(self, x: CpuOperand, matrix: "Tensor") -> bytes:
        """The step that copies the operand in an EXL2 matrix's order."""
        if not self._limits.permutes_inputs:
            raise ValueError(f"An EXL2 matrix does not suit {self._limits}.")
        return self._kernel(operands.permuted).step(
            x.rows,
            x=self._floats,
            stride=0,
            width=x.width,
            rows=x.rows,
            coded=self._coded + self._to_permuted,
            floats=self._floats + self._to_permuted,
            matrix=matrix.data_ptr(),
        )

    def _prepare(self, kernel: Kernel, x: "Tensor", width: int, **more: float) -> CpuOperand:
        rows = x.shape[0]
        if rows > self._limits.rows or width > widest_operand(self._limits) or width % GROUP:
            raise ValueError(f"An operand of {rows} x {width} does not suit {self._limits}.")
        step = kernel.step(
            rows,
            x=x.data_ptr(),
            stride=x.stride(0),
            width=width,
            rows=rows,
            coded=self._coded,
            floats=self._floats,
            **more,
        )
        self._submit(step)
        return CpuOperand(rows, width)

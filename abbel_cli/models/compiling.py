"""torch.compile, as abbel uses it: one graph for every batch, rounding where the uncompiled model rounds."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from abbel_cli.util.errors import first_line
from abbel_cli.util.process import set_for_call

# Without the emulation, the reference pass and the training pass would round apart, and show a KL that is not there.
_OPTIONS = {"emulate_precision_casts": True, "size_asserts": False, "pattern_matcher": False}
_MOST_GRAPHS = 256
_MARKED = "_sizes_are_marked"


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function. Its tensor arguments may vary in their first dimension, and those of indices in any.

    Tuples and dicts hold a stock layer's arguments, which are a batch of one, and vary in their second.
    """
    # The globals that stock layers read are code, which does not change. Checking them would slow every call.
    guards = {"guard_filter_fn": torch.compiler.skip_guard_on_globals_unsafe}
    graph = torch.compile(function, fullgraph=True, options=_OPTIONS | guards)  # type: ignore[arg-type]

    def run(*args: Any) -> Any:
        _mark_sizes(args, nested=False)
        return graph(*args)

    return run


def _mark_sizes(values: Iterable[Any], nested: bool) -> None:
    for value in values:
        if isinstance(value, tuple | dict):
            _mark_sizes(value if isinstance(value, tuple) else value.values(), nested=True)
        elif isinstance(value, Tensor) and not hasattr(value, _MARKED):  # Most are the same for every layer.
            setattr(value, _MARKED, True)
            varying = (
                range(1, min(value.dim(), 2)) if nested else range(1 if value.is_floating_point() else value.dim())
            )
            for dimension in varying:
                torch._dynamo.maybe_mark_dynamic(value, dimension)


def compile_failure(results: Callable[[bool], list[Tensor]]) -> str | None:
    """Returns why compiled code cannot be used here, or None if `results(True)` matches `results(False)`.

    Call it before any real work. The compiler tunes to the first sizes that it sees, which must not vary by run.
    """
    set_for_call(torch._dynamo.config, "recompile_limit", max(torch._dynamo.config.recompile_limit, _MOST_GRAPHS))
    # The backward pass then redoes the element-wise work before a matrix product, in place of keeping its result.
    set_for_call(torch._functorch.config, "ban_recompute_materialized_backward", False)
    try:
        expected, found = results(False), results(True)
    except Exception as error:  # Such as a machine without a C++ compiler.
        return first_line(error)
    return None if agree(found, expected) else "the compiled code gave other results"


def agree(found: list[Tensor], expected: list[Tensor]) -> bool:
    """Returns whether the results agree within the rounding of bf16."""
    return all((got.float() - want.float()).norm() <= 0.03 * want.float().norm() for got, want in zip(found, expected))

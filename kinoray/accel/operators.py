"""Functions that a compiled block calls as they are, and does not look into."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

_LIBRARY = torch.library.Library("kinoray", "FRAGMENT")


def opaque(name: str, shaped: Callable[..., Any]) -> Callable[[Function], Function]:
    """The function must leave its arguments alone, and return new tensors like those of `shaped`.

    `torch.library.custom_op` checks that in every call, and prepares for gradients. That costs
    too much where launching limits a step, as on LTX-2.
    """

    def define(function: Function) -> Function:
        _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=()))
        _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kinoray::{name}", shaped, lib=_LIBRARY)
        return cast(Function, getattr(torch.ops.kinoray, name).default)

    return define

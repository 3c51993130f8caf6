"""Triton's interpreter, with fixes. Import this before anything else imports Triton.

The interpreter stores bf16 as 16-bit integers. Its dot multiplies those integers, and its cast from
fp32 does not round to nearest even, so both are replaced. So are its FP8 conversions, which round
incorrectly at a power of two and do not keep NaN.
"""

import os
from dataclasses import replace

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_original_create_dot = interpreter.InterpreterBuilder.create_dot
_original_cast = interpreter.InterpreterBuilder.cast_impl
_original_convert_float = interpreter.InterpreterBuilder.create_fp_to_fp
_original_patch_language = interpreter._patch_lang
_original_run_grid = interpreter.GridExecutor.__call__
_patched_module_names: set[str] = set()  # in the current launch
_FP8_VALUES = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
_FP8_MAX = 448


def _upcast_to_float32(handle):
    if handle.dtype.scalar == tl.float8e4nv:
        return interpreter.TensorHandle(_FP8_VALUES[handle.data], tl.float32)
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    values = (handle.data.astype(np.uint32) << 16).view(np.float32)
    return interpreter.TensorHandle(values, tl.float32)


def _create_dot(builder, a, b, *arguments):
    return _original_create_dot(builder, _upcast_to_float32(a), _upcast_to_float32(b), *arguments)


def _cast_with_rounding(builder, source, target_type):
    if source.dtype.scalar != tl.float32 or target_type.scalar != tl.bfloat16:
        return _original_cast(builder, _upcast_to_float32(source), target_type)
    bits = torch.tensor(source.data).bfloat16().view(torch.uint16).numpy()
    return interpreter.TensorHandle(bits, tl.bfloat16)


def _convert_float(builder, source, target_type, rounding_mode):
    types = (source.dtype.scalar, target_type.scalar)
    if types == (tl.float8e4nv, tl.float32):
        return _upcast_to_float32(source)
    if types == (tl.float32, tl.float8e4nv):  # saturating, as on a GPU
        values = torch.tensor(source.data).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
        return interpreter.TensorHandle(values.view(torch.uint8).numpy(), tl.float8e4nv)
    return _original_convert_float(builder, source, target_type, rounding_mode)


def _patch_language_once(function):
    """Patch `triton.language` once for each module in a launch.

    The interpreter repeats this slow step at every device function call, and discards the result.
    """
    if function.__module__ in _patched_module_names:
        return None
    _patched_module_names.add(function.__module__)
    return _original_patch_language(function)


def _run_grid(executor, *args, **kwargs):
    _patched_module_names.clear()  # the previous launch undid its patches
    return _original_run_grid(executor, *args, **kwargs)


interpreter.InterpreterBuilder.create_dot = _create_dot
interpreter.InterpreterBuilder.cast_impl = _cast_with_rounding
interpreter.InterpreterBuilder.create_fp_to_fp = _convert_float
interpreter._patch_lang = _patch_language_once
interpreter.GridExecutor.__call__ = _run_grid

# The interpreter computes an overflow condition for each integer op, but asserts it only in debug
# mode, which is off.
interpreter.interpreter_builder.options = replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)

"""The fused ops. Each has a PyTorch reference, which is its specification, and one kernel.

An op's module holds its reference, its kernel wrapper and its sample inputs. To add an op, assign
an `Op` to a module-level name in this package: `optica.ops.registry` discovers it.

Shapes in docstrings use these letters:
    B: batch size, with one entry for each sample and prompt
    P: slots. A slot is the packed index of one temporal position of one branch
    T: tokens in a slot, which is grid rows x grid columns
    D: model width, H x d
    H: attention heads
    d: head dimension
    S: segments. A segment is the slots of one chunk of one branch
"""

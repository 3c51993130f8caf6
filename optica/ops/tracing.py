"""Support for tracing the ops with torch.compile."""

from collections.abc import Callable


def assume_constant_result[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Make torch.compile call `function` while tracing, and treat its result as a constant.

    `torch.compiler.assume_constant_result` sets the same attribute, but it also imports Dynamo,
    which takes a second. The `fullgraph` tests of the ops fail if torch renames the attribute.
    """

    def call_function(*args: P.args, **kwargs: P.kwargs) -> Result:
        return function(*args, **kwargs)

    call_function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return call_function

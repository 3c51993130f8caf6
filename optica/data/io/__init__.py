"""Video and image decoding, probing and encoding.

A `DataError` from a decoder gives the cause without the path ("it is truncated: ..."), because the
dataset report has the path in another column. Other callers prefix it with `add_error_context`.
"""

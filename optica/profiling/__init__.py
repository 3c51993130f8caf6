"""Cost counting on meta tensors, GPU monitoring, and the checks of `optica doctor`."""

"""Video generation from a trained model.

`pipeline` is the entry point. It calls `rollout`, the sampling loop, which calls `denoiser` for
each forward pass. `single_video` and `batch` write the results to files.
"""

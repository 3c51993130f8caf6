"""Flow matching: the noise schedule, the loss, guidance, the samplers and the step cache."""

"""The ids that keep Optica's random number streams independent."""

from enum import IntEnum, unique


@unique
class RngStream(IntEnum):
    """An entry of a numpy seed sequence, such as `[seed, sample_index, RngStream.TRAINING_NOISE]`.

    A data source seeds with `[seed, sample_index]` alone, which numpy pads with 0. Changing a value
    changes the result of resuming a stored run, and invalidates cached evaluations.
    """

    TRAINING_NOISE = 1  # a sample's prompt dropout, sigmas and noise
    EPOCH_ORDER = 2  # the permutation of a bucket's clips
    EVALUATION = 3  # evaluation clips, which must differ from training's for any seed
    IMAGE_CONDITIONING = 4  # whether a training step is conditioned on images

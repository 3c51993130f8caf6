"""Image embeddings, and their clustering by cosine similarity into duplicates or concepts."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from optica.encoders.fingerprint import fingerprint_model
from optica.encoders.transformers_loader import load_model
from optica.errors import ConfigError
from optica.utils.device import get_default_dtype
from optica.utils.hub import resolve_model_directory
from optica.utils.safetensors_io import TRANSFORMERS_WEIGHTS_NAME

_BATCH_SIZE = 1024  # all pairs within a batch are compared exactly
# A query probes at least this many IVF cells, and about this many representatives.
_MIN_PROBED_CELL_COUNT = 8
_PROBED_VECTOR_COUNT = 2048
_TRAINING_VECTORS_PER_CELL = 32
# The input normalization of DINOv2.
_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_STD = (0.229, 0.224, 0.225)


class ImageEmbedder:
    """A transformers image model, such as DINOv2. Its weights are loaded on first use."""

    def __init__(self, name_or_path: str, device: torch.device) -> None:
        self._model_directory = resolve_model_directory(
            name_or_path, ["config.json", TRANSFORMERS_WEIGHTS_NAME]
        )
        self._device = device
        self.identity = fingerprint_model(self._model_directory / TRANSFORMERS_WEIGHTS_NAME)

    @torch.no_grad()
    def __call__(self, frames: Tensor) -> np.ndarray:
        """Embed uint8 (S, H, W, 3) frames as fp16 unit vectors (S, D)."""
        images = frames.to(self._device) / 255
        images = (images - images.new_tensor(_IMAGENET_MEAN)) / images.new_tensor(_IMAGENET_STD)
        pixel_values = images.movedim(3, 1).to(self._model.dtype)
        embeddings = self._model(pixel_values=pixel_values).pooler_output
        return F.normalize(embeddings.flatten(1).float()).half().cpu().numpy()

    @cached_property
    def _model(self) -> Any:
        from transformers import AutoModel

        model = load_model(AutoModel, self._model_directory, get_default_dtype(self._device))
        if model.main_input_name != "pixel_values":
            raise ConfigError(
                f"curation.embedder must be an image model, not a {type(model).__name__}"
            )
        return model.to(self._device)


def assign_clusters(
    read_vectors: Callable[[range], np.ndarray], vector_count: int, similarity_threshold: float
) -> np.ndarray:
    """Cluster unit vectors greedily, in index order (leader clustering).

    A vector joins the most similar earlier representative if their cosine reaches the threshold,
    and otherwise becomes a representative. Representatives are stored in a FAISS IVF index, of
    which only the nearest cells are searched, so the cost is O(N^1.5).

    Args:
        read_vectors: Returns the vectors at these indices, as (len(indices), D).
        vector_count: N, the number of vectors.
        similarity_threshold: The minimum cosine similarity with a representative.

    Returns:
        int64 (N,): the index of each vector's representative, which may be its own.
    """
    assignments = np.empty(vector_count, np.int64)
    if vector_count == 0:
        return assignments
    ivf_index = _train_ivf_index(read_vectors, vector_count)
    for batch_start in range(0, vector_count, _BATCH_SIZE):
        batch = range(batch_start, min(batch_start + _BATCH_SIZE, vector_count))
        vectors = read_vectors(batch).astype(np.float32)
        indices = np.array(batch)
        probed_cell_count = ivf_index.nlist * _PROBED_VECTOR_COUNT // max(1, ivf_index.ntotal)
        ivf_index.nprobe = max(_MIN_PROBED_CELL_COUNT, probed_cell_count)
        similarities, neighbors = ivf_index.search(vectors, 1)
        best_similarities = similarities[:, 0]
        representatives = neighbors[:, 0]
        # This batch's new representatives are not in the index yet, so compare with them here.
        unassigned_rows = np.flatnonzero(best_similarities < similarity_threshold)
        for row, cosines in zip(unassigned_rows, vectors[unassigned_rows] @ vectors.T, strict=True):
            if best_similarities[row] < similarity_threshold:
                is_closer = (cosines > best_similarities) & (indices > indices[row])
                best_similarities[is_closer] = cosines[is_closer]
                representatives[is_closer] = indices[row]
                representatives[row] = indices[row]
        is_representative = representatives == indices
        ivf_index.add_with_ids(vectors[is_representative], indices[is_representative])
        assignments[indices] = representatives
    return assignments


def _train_ivf_index(read_vectors: Callable[[range], np.ndarray], vector_count: int) -> Any:
    """Return an empty FAISS index, whose k-means cells are fitted to evenly spaced vectors."""
    import faiss

    cell_count = 4 * math.isqrt(vector_count) if vector_count > _PROBED_VECTOR_COUNT else 1
    stride = max(1, vector_count // (_TRAINING_VECTORS_PER_CELL * cell_count))
    training_vectors = read_vectors(range(0, vector_count, stride)).astype(np.float32)
    ivf_index: Any = faiss.index_factory(
        training_vectors.shape[1], f"IVF{cell_count},SQfp16", faiss.METRIC_INNER_PRODUCT
    )
    ivf_index.by_residual = False  # so that fp16 embeddings are stored exactly
    ivf_index.cp.niter = 4
    ivf_index.cp.min_points_per_centroid = 1
    ivf_index.train(training_vectors)
    return ivf_index


def compute_cluster_size_limit(cluster_sizes: np.ndarray, max_excluded_fraction: float) -> int:
    """Return the lowest cluster size limit that excludes at most this fraction of the clips.

    The limit is never below the mean size, so a balanced dataset loses no clip.
    """
    max_excluded_count = max_excluded_fraction * cluster_sizes.sum()

    def is_within_budget(limit: int) -> bool:
        return (cluster_sizes - limit).clip(0).sum() <= max_excluded_count

    limits = range(math.ceil(cluster_sizes.mean()), cluster_sizes.max() + 1)
    return limits[bisect_left(limits, True, key=is_within_budget)]

"""Label inference: rows of one class send back gradients that point the same way."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.cluster.vq import kmeans, vq
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import normalize

from silotune.schema.split_run import LabelInference


def cluster(gradients: Sequence[torch.Tensor], classes: int) -> np.ndarray:
    """A group for each row. A key sums to 1, so the sum over a row's messages is the row's own gradient."""
    sums = [gradient.sum(0) for gradient in gradients]
    strongest = torch.stack([normalize(row[row.norm(dim=1).argmax()], dim=0, eps=1e-30) for row in sums])
    directions = torch.linalg.svd(strongest, full_matrices=False).Vh[: max(1, classes - 1)]
    points = normalize(strongest @ directions.T, dim=1).double().numpy()
    return vq(points, kmeans(points, min(classes, len(points)), seed=0)[0])[0]


def score_groups(groups: np.ndarray, labels: Sequence[int], classes: int) -> LabelInference:
    """Under the best naming of the groups, which one known record of each class would give the server."""
    counts = np.zeros((classes, classes))
    for group, label in zip(groups, labels, strict=True):
        counts[group, label] += 1
    right = counts[linear_sum_assignment(counts, maximize=True)].sum()
    return LabelInference(accuracy=float(right / len(labels)), majority=float(counts.sum(0).max() / len(labels)))

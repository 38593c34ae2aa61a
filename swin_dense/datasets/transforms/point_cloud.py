"""Pipeline steps on a dict of `points` (N, D) and, in training and scoring, `targets` (N,)."""

from typing import Any

import numpy as np

PointCloud = dict[str, Any]


class CenterPoints:
    """Moves the median to the origin, so that a scan may lie anywhere, as on a map."""

    def __call__(self, cloud: PointCloud) -> PointCloud:
        return cloud | {"points": cloud["points"] - np.median(cloud["points"], axis=0)}


class RandomSphereCrop:
    """Keeps the points around a random one, at their own density."""

    def __init__(self, max_points: int) -> None:
        self.max_points = max_points

    def __call__(self, cloud: PointCloud) -> PointCloud:
        points = cloud["points"]
        # From half of `max_points`, so that training sees every share of padding in the tree.
        count = np.random.randint(self.max_points // 2, self.max_points) + 1
        distances = np.square(points - points[np.random.randint(len(points))]).sum(axis=1)
        kept = np.argsort(distances, kind="stable")[:count]
        return cloud | {"points": points[kept], "targets": cloud["targets"][kept]}


class RandomRotateFlip:
    """By a random angle about the vertical, and mirrored half of the time."""

    def __call__(self, cloud: PointCloud) -> PointCloud:
        angle, side = np.random.uniform(0, 2 * np.pi), np.random.choice([-1, 1])
        turn = np.eye(cloud["points"].shape[1])
        turn[:2, :2] = [np.cos(angle), np.sin(angle)], [-side * np.sin(angle), side * np.cos(angle)]
        return cloud | {"points": cloud["points"] @ turn}

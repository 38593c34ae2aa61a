"""Point clouds through the train, test and predict commands."""

import json
from pathlib import Path

import meshio
import numpy as np
import pytest
from PIL import Image

from swin_dense.datasets.point_cloud import PointCloudDataset
from swin_dense.datasets.reader import read_dataset
from swin_dense.points import CloudPredictor
from tests.helpers import ROOT

SCANS = ROOT / "tests/configs/tiny_erwin.py"
CARS = ROOT / "configs/erwin_shapenet_car.py"
SMALL_CAR = [
    "--cfg-options",
    "train_dataloader.num_workers=0",
    "optim_wrapper.optimizer.lr=0.01",
] + [
    f"model.backbone.{option}"
    for option in ("widths=[16,16]", "depths=[1,1]", "decoder_depths=[0]", "ball_sizes=[16,16]")
]


def save(path, array):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    np.save(path, array) if str(path).endswith(".npy") else array.tofile(path)


@pytest.fixture
def scans():
    """Two layers, far from the origin as a map's coordinates are."""
    random = np.random.default_rng(0)
    for index in range(3):
        points = random.normal(size=(150 + index, 3))
        save(f"data/labels/{index}.npy", np.int32(1 + (points[:, 2:] > 0)))
        save(f"data/points/{index}.npy", points + np.array([5e7, 4e7, 9e7]))
    Path("data/classes.txt").write_text("地面\n$tree$\n", encoding="utf-8")


def test_point_segmenter_predictions_match_its_metrics(cli, scans):
    rate = "--cfg-options", "optim_wrapper.optimizer.lr=0.02"
    cli(
        "train", SCANS, "--data", "data", "--work-dir", "run", "--max-iters", 30, "--seed", 0, *rate
    )
    cli("test", "run/best.pth", "--data", "data", "--out", "scores.json")
    cli("predict", "run/best.pth", "data", "--out", "out")
    name = Path(Path("run/held_out.txt").read_text().strip()).stem
    scores, written = (
        json.loads(Path("scores.json").read_text()),
        meshio.read(f"out/points/{name}.ply"),
    )
    accuracy = (
        100 * (written.point_data["label"] == np.load(f"data/labels/{name}.npy")[:, 0]).mean()
    )
    assert scores["mIoU"] > 70 and scores["aAcc"] == pytest.approx(accuracy, abs=0.006)
    assert np.array_equal(written.points, np.load(f"data/points/{name}.npy"))
    assert len(np.unique(written.point_data["red"])) == 2 and Image.open("out/points/2.png").width
    assert np.array_equal(
        CloudPredictor("run/best.pth")(written.points).values, written.point_data["label"]
    )


def test_point_regression_reports_data_units_and_keeps_lowest_error(cli):
    random = np.random.default_rng(0)
    for name in "abc":
        points = random.uniform(-0.5, 0.5, (90, 3))
        save(f"cars/data/{name}/press.npy", 5000 + 100 * points[:, 0])
        meshio.write(f"cars/data/{name}/tri_mesh.ply", meshio.Mesh(points, []))
    Path("cars/train.txt").write_text("\ufeffa, c\r\n")
    Path("cars/val.txt").write_text("b,")
    options = *SMALL_CAR, "train_cfg.max_iters=40", "train_cfg.val_interval=10"
    cli("train", CARS, "--data", "cars", "--work-dir", "run", "--seed", 0, *options)
    cli("test", CARS, "run/best.pth", "--data", "cars", "--out", "scores.json", *SMALL_CAR)
    cli("predict", "run/best.pth", "cars/data/b", "--out", "out")
    truth = np.load("cars/data/b/press.npy")
    error = np.square(meshio.read("out/tri_mesh.ply").point_data["value"] - truth).mean()
    assert json.loads(Path("scores.json").read_text())["mse"] == pytest.approx(error, rel=1e-3)
    history = map(json.loads, Path("run/history.jsonl").read_text().splitlines())
    assert min(row["val"]["mse"] for row in history if "val" in row) == pytest.approx(
        error, rel=1e-3
    )
    assert error < truth.var() / 2


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("points/1.npy", np.full((151, 3), np.nan), "NaN or infinite coordinates"),
        ("points/2.npy", np.zeros((0, 3)), "contains no points"),
        ("points/1.npy", np.zeros((3, 151)), "not (points, 3)"),
        ("labels/2.npy", np.ones(7), "has 7 entries"),
        ("labels/0.npy", np.full(150, 3), "has the labels 3"),
        ("points/new.npy", np.zeros((9, 3)), "has no labels"),
    ],
)
def test_train_names_invalid_point_files(cli, scans, path, content, message):
    save(f"data/{path}", content)
    error = cli("train", SCANS, "--data", "data", "--work-dir", "run", status=2)
    assert message in error and path in error and not Path("run").exists()


def test_train_rejects_zero_based_point_labels(cli, scans):
    for path in Path("data/labels").iterdir():
        save(path, np.load(path) - 1)
    assert "may count from 0" in cli("train", SCANS, "--data", "data", status=2)
    Path("data/classes.txt").unlink()
    assert "if it is a class, add 1" in cli("train", SCANS, "--data", "data", status=2)
    assert "% of the points have the label 0" in cli("check-data", "data")


def test_read_dataset_does_not_validate_on_test_split(scans):
    Path("data/test.txt").write_text("1")
    splits = read_dataset("data").splits
    assert {Path(cloud.image).stem for cloud in splits["train"] + splits["val"]} == {"0", "2"}


def test_point_cloud_dataset_reads_kitti_and_shapenet_layouts(tmp_path):
    for sequence in ("00", "08", "11"):
        save(
            f"kitti/dataset/sequences/{sequence}/velodyne/0.bin",
            np.float32(np.eye(4) * (1 + int(sequence))),
        )
        if sequence != "11":
            save(
                f"kitti/dataset/sequences/{sequence}/labels/0.label",
                np.uint32([252 + (7 << 16), 60, 99, 81]),
            )
    splits = read_dataset("kitti").splits
    assert {name: [Path(p.image).parts[-3] for p in pairs] for name, pairs in splits.items()} == {
        "train": ["00"],
        "val": ["08"],
    }
    scan = PointCloudDataset("kitti", "val", metainfo={"classes": range(19)})[0]
    assert scan["data_samples"].tolist() == [1, 9, 0, 19]
    assert np.array_equal(scan["inputs"], 9 * np.eye(4, 3))

    points, surface = np.random.rand(3682, 3), np.r_[:16, 112:3682]
    for fold in (0, 1):
        save(f"cars/param{fold}/abc/press.npy", points[:, 0])
        mesh = meshio.Mesh(
            points + np.array([0, fold, 0]), [("quad", np.resize(surface, (897, 4)))]
        )
        meshio.vtk.write(f"cars/param{fold}/abc/quadpress_smpl.vtk", mesh, "4.2", binary=False)
    car = PointCloudDataset("cars", "val")[0]
    assert car["inputs"].shape == (3586, 3) and car["inputs"][:, 1].max() <= 1
    assert np.allclose(car["inputs"][:, 0], car["data_samples"])

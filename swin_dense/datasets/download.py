"""Fetching the public datasets: resumable, verified, and unpacked only inside their directory."""

import shutil
import zipfile
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from ..utils.download import compute_checksum, download_file
from ..utils.progress_bar import ProgressBar


class Archive(NamedTuple):
    url: str
    md5: str
    extracted_path: str  # the archive's one top-level directory


class PublicDataset(NamedTuple):
    directory: str  # where the shipped configs expect the archives' directories
    archives: tuple[Archive, ...]


_COCO = "http://images.cocodataset.org"
_ADE20K = "https://data.csail.mit.edu/places/ADEchallenge/ADEChallengeData2016.zip"
PUBLIC_DATASETS = {
    "coco": PublicDataset(
        "data/coco",
        (
            Archive(
                f"{_COCO}/annotations/annotations_trainval2017.zip",
                "f4bbac642086de4f52a3fdda2de5fa2c",
                "annotations",
            ),
            Archive(f"{_COCO}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80", "val2017"),
            Archive(f"{_COCO}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2", "train2017"),
        ),
    ),
    "ade20k": PublicDataset(
        "data/ade",
        (Archive(_ADE20K, "7328b3957e407ddae1d3cbf487f149ef", "ADEChallengeData2016"),),
    ),
}


def fetch_archive(archive: Archive, directory: Path) -> None:
    """Download `archive` and extract it into `directory`, resuming an earlier call."""
    target = directory / archive.extracted_path
    if target.exists():
        print(f"{target} is already there.")
        return
    directory.mkdir(parents=True, exist_ok=True)
    file = directory / f".{archive.extracted_path}.zip.partial"
    download_file(archive.url, file)
    if (digest := compute_checksum(file, "md5")) != archive.md5:
        file.unlink()
        raise InputError(
            f"{archive.url} arrived damaged (MD5 {digest}, expected {archive.md5}), and is "
            "discarded. Run the command again."
        )
    temp_path = directory / f".{archive.extracted_path}.unpacking"
    _extract_archive(file, temp_path, archive)
    (temp_path / archive.extracted_path).rename(target)
    temp_path.rmdir()
    file.unlink()


def _extract_archive(file: Path, temp_path: Path, archive: Archive) -> None:
    shutil.rmtree(temp_path, ignore_errors=True)
    with zipfile.ZipFile(file) as zip_file:
        members = zip_file.infolist()
        for member in members:
            parts = Path(member.filename).parts
            if parts[:1] != (archive.extracted_path,) or ".." in parts:
                raise InputError(
                    f"{archive.url} contains {member.filename}, which is outside "
                    f"{archive.extracted_path}/. Nothing was unpacked."
                )
        required_bytes = sum(member.file_size for member in members)
        if required_bytes > shutil.disk_usage(file).free:
            raise InputError(
                f"Unpacking {archive.url} needs {required_bytes / 2**30:.1f} GB in "
                f"{file.parent}. Free some space and run the command again."
            )
        for member in ProgressBar(
            members, desc=f"Unpacking {archive.extracted_path}", unit=" files"
        ):
            zip_file.extract(member, temp_path)

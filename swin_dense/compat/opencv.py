"""mmengine and mmcv require OpenCV's desktop build, which links to libraries that servers lack."""

from ..errors import InputError


def require_opencv() -> None:
    """Raise `InputError` with installation instructions if `cv2` cannot be imported."""
    try:
        import cv2  # noqa: F401
    except ImportError as error:
        raise InputError(
            f"OpenCV, which mmcv needs, does not load: {error}. Install its system libraries "
            "(Debian, Ubuntu: apt-get install libgl1 libglib2.0-0), or without root switch to the "
            "build that needs none: pip uninstall -y opencv-python && pip install "
            "--force-reinstall --no-deps opencv-python-headless"
        ) from None

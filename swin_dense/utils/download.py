"""HTTP downloads, their cache, and the removal of credentials from URLs."""

import base64
import contextlib
import hashlib
import http.client
import json
import logging
import re
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from email.utils import parsedate_to_datetime
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO
from urllib.parse import quote, unquote, urlsplit

from filelock import FileLock

from ..errors import InputError
from .cache import compute_digest
from .files import DISK_FULL_ERRNOS, TEMP_SUFFIX, atomic_write
from .progress_bar import ProgressBar

_BLOCK_BYTES = 2**20
_TIMEOUT_SECONDS = 60
_MAX_FILE_NAME_LENGTH = 150
# A signed URL can expire between the early download and the load, and then returns 401 or 403.
_UNAVAILABLE_STATUSES = (401, 403, 429)
_VERSION_HEADERS = ("ETag", "Last-Modified", "Content-Length")
# A URL ends at whitespace or at a closing quote. An apostrophe inside a word is part of it.
_URL_CHARACTER = r"""(?:[^\s"'<>\\]|'(?=[\w%@]))"""
_USER_INFO = re.compile(
    rf"""(?<=\w://)(?:
        (?:(?![/?\#]){_URL_CHARACTER})*
        | [\w.%-]+:(?!\d*[/?\#]){_URL_CHARACTER}*  # a password with an unescaped delimiter
    )@""",
    re.VERBOSE,
)
_QUERY = re.compile(
    rf"""(\w://(?:
        (?:(?![?\#]){_URL_CHARACTER})*+
        | (?:(?![?\#]){_URL_CHARACTER}|[ ])*+(?=\?[\w.%-]+=)  # a path with unescaped spaces
    ))[?\#](?:(?![.,:;)\]]+\s){_URL_CHARACTER})*""",
    re.VERBOSE,
)


class UrlUnavailableError(InputError):
    """The server gave no information about the file: no response, a failure, or no access."""


def redact_url(text: str) -> str:
    """Return `text` without the user info, query and fragment of any URL in it."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def get_url_file_name(url: str) -> str:
    """Return the last path component of `url`, without parameters, query or fragment."""
    return PurePosixPath(re.split(r"[;?#]", _USER_INFO.sub("", url))[0]).name


def download_file(url: str, file: Path) -> None:
    """Download `url` to `file`. An existing `file` is treated as a partial download and resumed."""
    offset = file.stat().st_size if file.exists() else 0
    remedy = "Run the command again to continue the download."
    with _open_url(url, remedy, offset) as response:
        if response.status != http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            is_resumed = response.status == http.HTTPStatus.PARTIAL_CONTENT
            with file.open("ab" if is_resumed else "wb") as stream:
                _copy_body(response, stream, url)


def download_to_cache(
    url: str,
    cache_dir: Path,
    validate: Callable[[Path], object],
    remedy: str,
    is_immutable: bool = False,
) -> Path:
    """Return the path of a validated, current copy of `url`, downloading it if necessary.

    A cached copy is reused if the response headers prove that the file is unchanged, or, with a
    warning, if the request raises `UrlUnavailableError`.

    Args:
        validate: raises for a downloaded file that must not enter the cache.
        remedy: the last sentence of an error message.
        is_immutable: the content of `url` never changes, so a cached copy needs no request.
    """
    # The query may select the file, so it is part of the digest, though not of the name.
    digest = hashlib.sha256(_USER_INFO.sub("", url).partition("#")[0].encode()).hexdigest()[:12]
    name = re.sub(r"[^\w.-]", "_", get_url_file_name(url), flags=re.ASCII)
    path = cache_dir / f"{digest}-{name[-_MAX_FILE_NAME_LENGTH:]}"
    metadata_path = Path(f"{path}.json")
    cache_dir.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        cached_version = _read_cached_version(path, metadata_path)
        if is_immutable and cached_version is not None:
            return path
        temp_path = Path(f"{path}{TEMP_SUFFIX}")
        try:
            with _open_url(url, remedy) as response:
                version = _get_version(response)
                if version and version == cached_version:
                    return path
                with temp_path.open("wb") as stream:
                    _copy_body(response, stream, url)
            validate(temp_path)
            metadata_path.unlink(missing_ok=True)
            with atomic_write(path) as synced_path:
                temp_path.replace(synced_path)
        except UrlUnavailableError:
            if not path.exists():
                raise
            warn_unverified_copy(url, path)
            return path
        finally:
            temp_path.unlink(missing_ok=True)
        metadata_path.write_text(json.dumps({"version": version, "size": path.stat().st_size}))
    return path


def warn_unverified_copy(url: str, path: Path) -> None:
    """Log that `path` is used for `url` without revalidation."""
    from mmengine.logging import print_log

    message = f"Could not check {redact_url(url)} for changes. Using the cached copy {path}."
    print_log(message, logger="current", level=logging.WARNING)


def compute_checksum(file: Path, algorithm: str) -> str:
    """Return the hexadecimal digest of `file` for a `hashlib` algorithm name."""
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, lambda: hashlib.new(algorithm, usedforsecurity=False))
    return digest.hexdigest()


@contextlib.contextmanager
def _open_url(url: str, remedy: str, offset: int = 0) -> Iterator[http.client.HTTPResponse]:
    """Yield the response from byte `offset`, and translate network errors to `InputError`."""
    response: Any = None
    try:
        try:
            request = _create_request(url, offset)
            response = urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS)
        except urllib.error.HTTPError as error:
            if not (offset and error.code == http.HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                raise
            response = error
        except (ValueError, http.client.InvalidURL):
            # The message of either can quote a part of the credentials.
            raise InputError(f"{redact_url(url)} is not a valid URL.") from None
        with response:
            yield response
    except (OSError, http.client.HTTPException) as error:
        if getattr(error, "errno", None) in DISK_FULL_ERRNOS:
            raise
        status = getattr(error, "code", http.HTTPStatus.SERVICE_UNAVAILABLE)
        is_unavailable = response is None and (status >= 500 or status in _UNAVAILABLE_STATUSES)
        error_class = UrlUnavailableError if is_unavailable else InputError
        raise error_class(redact_url(f"Could not download {url}: {error}. {remedy}")) from None


def _create_request(url: str, offset: int) -> urllib.request.Request:
    parts = urlsplit(url)
    user_info, _, host = parts.netloc.rpartition("@")
    path, query = (quote(text, safe="%/?:@!$&'()*+,;=[]") for text in (parts.path, parts.query))
    request = urllib.request.Request(
        parts._replace(netloc=host, path=path, query=query, fragment="").geturl(),
        headers={"Range": f"bytes={offset}-"} if offset else {},
    )
    if user_info:
        credentials = unquote(f"{parts.username}:{parts.password or ''}").encode()
        # Unredirected, so that another host never receives it.
        request.add_unredirected_header(
            "Authorization", f"Basic {base64.b64encode(credentials).decode()}"
        )
    return request


def _copy_body(response: http.client.HTTPResponse, stream: BinaryIO, url: str) -> None:
    offset, name = stream.tell(), get_url_file_name(url)
    total = response.length and offset + response.length
    with ProgressBar(desc=name, total=total, initial=offset, unit="B", unit_scale=True) as bar:
        while block := response.read(_BLOCK_BYTES):
            bar.update(stream.write(block))
    if response.length:
        raise ConnectionError("the connection closed early")


def _get_version(response: http.client.HTTPResponse) -> str:
    """Return a digest of the headers that identify the content, or "" if they do not."""
    headers = response.headers
    is_identified = "ETag" in headers
    with contextlib.suppress(ValueError):
        # A file that was modified in the second of the response can change again under the same
        # timestamp, from which many servers also derive the ETag.
        modified, now = (parsedate_to_datetime(headers[name]) for name in ("Last-Modified", "Date"))
        is_identified = modified.timestamp() < now.timestamp()
    # A redirect's query is left out, because a signed one differs in each response.
    fields = [redact_url(response.url), *map(headers.get, _VERSION_HEADERS)]
    return compute_digest(fields) if is_identified else ""


def _read_cached_version(path: Path, metadata_path: Path) -> str | None:
    """Return the `_get_version` of a complete cache entry, or None if there is none."""
    with contextlib.suppress(OSError, ValueError, KeyError):
        metadata = json.loads(metadata_path.read_bytes())
        if metadata["size"] == path.stat().st_size:
            return metadata["version"]
    return None

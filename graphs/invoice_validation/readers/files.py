"""The files that a run is given: those in folders, in ZIP files and attached to mails."""

import email
import email.policy
import io
import mimetypes
import os
import zipfile
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from email.message import EmailMessage
from functools import partial
from pathlib import Path, PurePosixPath

from ..errors import CannotRun, Unreadable

MAX_FILE_BYTES = 100_000_000
MAX_UNPACKED_BYTES = 500_000_000
MAX_MEMBERS = 10_000
MAX_DEPTH = 3
CONTAINERS = (".zip", ".eml")

_SYSTEM_FILES = (".ds_store", "._", "~$", ".~lock", "__macosx", "thumbs.db", "desktop.ini")
_SIGNATURES = ("pkcs7-signature", "x-pkcs7-signature", "pgp-signature")


@dataclass(frozen=True)
class File:
    label: str
    read: Callable[[], bytes]
    """It raises `Unreadable` or `OSError` for a file that cannot be read."""
    is_named: bool = False
    """Whether the user named this very file."""

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.label).suffix.lower()


def read_bytes(path: Path) -> bytes:
    if path.stat().st_size <= MAX_FILE_BYTES:
        with path.open("rb") as file:
            if len(data := file.read(MAX_FILE_BYTES + 1)) <= MAX_FILE_BYTES:
                return data
    raise Unreadable(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")


def files_at(paths: Iterable[Path], skip: Container[Path], notices: list[str]) -> list[File]:
    """Each file once, with a label that no other has. Inside a folder, `skip` is left out."""
    found: dict[str, tuple[Path, str, bool]] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise CannotRun(f"{path}: there is no such file or folder.")
        if not path.is_dir():
            found[os.path.realpath(path)] = (path, path.name, True)
            continue
        for file in _walk(path, notices):
            if Path(real := os.path.realpath(file)) not in skip:
                found.setdefault(real, (file, file.relative_to(path).as_posix(), False))
    labels = Counter(label for _, label, _ in found.values())
    return [
        File(
            _as_text(label if labels[label] == 1 else str(path)),
            partial(read_bytes if is_named else _read_regular_file, path),
            is_named,
        )
        for path, label, is_named in found.values()
    ]


def _as_text(name: str) -> str:
    return name.replace("\0", "").encode(errors="replace").decode()


def _is_system_file(name: str) -> bool:
    return any(part.lower().startswith(_SYSTEM_FILES) for part in name.split("/"))


def _walk(folder: Path, notices: list[str]) -> Iterator[Path]:
    """All that is in a folder. What cannot be listed is given as a file, and so is held."""
    for path in sorted(folder.iterdir()):
        if _is_system_file(path.name):
            continue
        if path.name.startswith("."):
            notices.append(f"{_as_text(path.name)}: hidden, so it was not read")
        elif path.is_dir() and not path.is_symlink() and os.access(path, os.R_OK | os.X_OK):
            yield from _walk(path, notices)
        else:
            yield path


def _read_regular_file(path: Path) -> bytes:
    if not path.is_file():
        raise Unreadable("it is a broken link, a link to a folder, a closed folder or a device")
    return read_bytes(path)


class Unpacker:
    """It opens one container and those inside it, within one budget for them all."""

    def __init__(self, notices: list[str]) -> None:
        self._notices = notices
        self._bytes = 0
        self._members = 0

    def members(self, container: File, data: bytes, depth: int) -> list[File]:
        if depth >= MAX_DEPTH:
            raise Unreadable(f"it lies inside {MAX_DEPTH} other mails or ZIP files; unpack it")
        opened = self._attachments if container.suffix == ".eml" else self._zipped
        try:
            named = list(opened(container.label, data))
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable(f"it is a damaged {container.suffix} file: {error}") from None
        if not named:
            raise Unreadable("it has no file in it, and the text of a mail is not read")
        copies = Counter[str]()
        files = []
        for name, read in named:
            copies[name] += 1
            folder = f"{copies[name]}/" * (copies[name] > 1)
            files.append(File(f"{container.label}/{folder}{_as_text(name)}", read))
        return files

    def _spend(self, size: int) -> None:
        self._bytes += size
        self._members += 1
        if self._bytes > MAX_UNPACKED_BYTES or self._members > MAX_MEMBERS:
            limits = f"{MAX_MEMBERS:,} files or {MAX_UNPACKED_BYTES:,} bytes"
            raise Unreadable(f"it unpacks to more than {limits}")

    def _zipped(self, label: str, data: bytes) -> Iterator[tuple[str, Callable[[], bytes]]]:
        archive = zipfile.ZipFile(io.BytesIO(data))
        for member in archive.infolist():
            if not member.is_dir() and not _is_system_file(member.filename):
                self._spend(member.file_size)
                yield member.filename, partial(_unzip, archive, member)

    def _attachments(self, label: str, data: bytes) -> Iterator[tuple[str, Callable[[], bytes]]]:
        mail = email.message_from_bytes(data, policy=email.policy.default)
        for part in mail.walk():
            if part.is_multipart():
                if part.defects:  # such as a mail that was cut off
                    raise Unreadable(f"the mail is damaged: {type(part.defects[0]).__name__}")
            elif _is_picture_in_text(part):
                self._notices.append(f"{label}: a picture in its text was not read")
            elif not _is_text_or_signature(part):
                content = part.get_payload(decode=True)
                content = content if isinstance(content, bytes) else b""
                self._spend(len(content))
                suffix = mimetypes.guess_extension(part.get_content_type()) or ""
                yield part.get_filename() or f"attachment{suffix}", partial(bytes, content)


def _is_picture_in_text(part: EmailMessage) -> bool:
    """Such as the logo under a signature."""
    is_picture = part.get_content_maintype() == "image"
    return is_picture and "Content-ID" in part and not part.is_attachment()


def _is_text_or_signature(part: EmailMessage) -> bool:
    is_text = part.get_content_type() in ("text/plain", "text/html")
    is_body = is_text and not part.get_filename() and not part.is_attachment()
    return is_body or part.get_content_subtype() in _SIGNATURES


def _unzip(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.file_size > MAX_FILE_BYTES:
        raise Unreadable(f"it is larger than the limit of {MAX_FILE_BYTES:,} bytes")
    try:
        with archive.open(member) as file:
            return file.read(member.file_size + 1)
    except Exception as error:
        raise Unreadable(f"it cannot be unpacked: {str(error).rpartition('> ')[2]}") from None

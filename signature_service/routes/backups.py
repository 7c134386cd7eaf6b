"""Export and import routes. Both spool ciphertext to a temporary file, so a slow client holds no transaction open."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from tempfile import SpooledTemporaryFile
from typing import IO, Annotated

from fastapi import Header, Request
from fastapi.responses import StreamingResponse

from rilievo.errors import InvalidRequestError, UnavailableError
from rilievo.schemas.galleries import PASSPHRASE_HEADER, Gallery
from rilievo.schemas.names import Name
from rilievo.server.routing import create_router
from rilievo.server.uploads import LimitedBody, read_uploads
from signature_service.backups import export_gallery, import_gallery
from signature_service.routes.context import read_provenance, run_backup, run_with_galleries

router = create_router("/v1/galleries")

Passphrase = Annotated[str, Header(alias=PASSPHRASE_HEADER)]
MAX_BACKUP_BYTES = 64 << 30
_IN_MEMORY_BYTES, _CHUNK_BYTES = 16 << 20, 1 << 20


@router.get("/{gallery}/export")
async def export_backup(request: Request, gallery: Name, passphrase: Passphrase) -> StreamingResponse:
    """Stream an encrypted backup of the gallery."""
    passphrase = _decode_header(passphrase)
    with ExitStack() as stack:
        file = stack.enter_context(_open_temporary_file())
        await run_backup(request, lambda service: export_gallery(service.store, gallery, passphrase, file))
        cleanup = stack.pop_all()

    def iter_chunks() -> Iterator[bytes]:
        with cleanup:
            file.seek(0)
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")

    headers = {"content-disposition": 'attachment; filename="gallery.backup"'}
    return StreamingResponse(iter_chunks(), media_type="application/octet-stream", headers=headers)


@router.post("/{gallery}/import", status_code=201)
async def import_backup(request: Request, gallery: Name, passphrase: Passphrase) -> Gallery:
    """Import a backup, sent as the multipart field `backup` or as the whole body."""
    passphrase, marker = _decode_header(passphrase), (await read_provenance(request)).erasure_marker
    with _open_temporary_file() as file:
        if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
            uploads = await read_uploads(request, "backup")
            if [upload.field for upload in uploads] != ["backup"]:
                raise InvalidRequestError("Send exactly one backup file, as the field `backup` or as the whole body.")
            file.write(uploads.pop().data)
        else:
            async for chunk in LimitedBody(request, MAX_BACKUP_BYTES):
                file.write(chunk)
        await run_backup(request, lambda service: import_gallery(service.store, gallery, passphrase, file, marker))
    return await run_with_galleries(request, lambda service: service.describe_gallery(gallery))


@contextmanager
def _open_temporary_file() -> Iterator[IO[bytes]]:
    try:
        with SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
            yield file
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
        detail = "The server's temporary directory has no space for the backup. Free some, or set TMPDIR."
        raise UnavailableError(detail) from error


def _decode_header(header: str) -> str:
    """Return the UTF-8 text of a header, whose bytes Starlette decodes as Latin-1."""
    return header.encode("latin-1").decode(errors="surrogateescape")

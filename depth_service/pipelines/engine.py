"""The registry of one process's pipelines, by pack."""

import threading
from collections import OrderedDict
from dataclasses import replace
from functools import cache, lru_cache
from typing import TYPE_CHECKING

from depth_service.embedding.embedder import FaceEmbedder
from depth_service.embedding.weights import BuiltinEmbedder
from depth_service.inference.sessions import MediaPipeSessions
from depth_service.morphable_model.face_pack import FacePack
from depth_service.pipelines.photos import PhotoPipeline
from depth_service.sparse_coding.settings import BUILTIN_PACKS
from rilievo.errors import InvalidRequestError, PackMissingError
from rilievo.io.packs import DEFAULT_FACE_PACK, Pack, index_builtin_packs, load_builtin_pack
from rilievo.schemas.faces import Method

if TYPE_CHECKING:
    from depth_service.pipelines.scans import ScanPipeline

_MAX_UPLOADED_PACKS, _MAX_SCAN_PIPELINES = 8, 3
# A dictionaries pack displaces this pack's fit, but the result carries only the dictionaries' hash, which a gallery
# may pin. So this must not follow the default face pack.
_DICTIONARY_FACE_PACK = "face-1"


class Engine:
    """Constructs and caches pipelines. It is thread-safe.

    A pack is selected by `sha256`: the hash of a built-in or loaded pack, or None for the default face pack.
    """

    def __init__(self, sessions: MediaPipeSessions) -> None:
        self._sessions = sessions
        self._uploaded: OrderedDict[str, PhotoPipeline | FaceEmbedder] = OrderedDict()
        self.builtin_embedder = BuiltinEmbedder(sessions.weights_directory)
        self._lock = threading.Lock()
        self._get_builtin = cache(lambda name: self._create_pipeline(load_builtin_pack(name), is_trusted=True))
        self.get_scan_pipeline = lru_cache(_MAX_SCAN_PIPELINES)(self._create_scan_pipeline)
        self.default = self._get_builtin(DEFAULT_FACE_PACK)

    def load_pack(self, pack: Pack) -> None:
        """Validate an uploaded pack and create its sessions, evicting the least recently used pack if necessary."""
        is_embedding = pack.manifest.kind == "embedding"
        loaded = FaceEmbedder.from_pack(pack) if is_embedding else self._create_pipeline(pack, is_trusted=False)
        with self._lock:
            self._uploaded[pack.sha256] = loaded
            while len(self._uploaded) > _MAX_UPLOADED_PACKS:
                self._uploaded.popitem(last=False)

    def get_pipeline(self, sha256: str | None, method: Method = "guided") -> PhotoPipeline:
        """Return the photo pipeline of a pack. A dictionaries pack determines its own method.

        Raises:
            PackMissingError: If the pack is neither built in nor loaded.
            InvalidRequestError: If the pack is an uploaded face pack and `method` is not `guided`.
        """
        if sha256 is None or sha256 in index_builtin_packs():
            builtin = self.default if sha256 is None else self._get_builtin(index_builtin_packs()[sha256])
            return builtin if method == "guided" or builtin.dictionaries else self._get_builtin(BUILTIN_PACKS[method])
        if isinstance(pipeline := self._get_uploaded(sha256), FaceEmbedder):
            raise InvalidRequestError("That model is an embedding pack, which only an `appearance` gallery can use.")
        if method != "guided" and not pipeline.dictionaries:
            raise InvalidRequestError(f"method={method} needs a pack of dictionaries, and that model is a face pack.")
        return pipeline

    def find_uploaded_embedder(self, sha256: str | None) -> FaceEmbedder | None:
        """Return the embedder of a pack, or None if it has another kind. It may raise `PackMissingError`."""
        loaded = None if sha256 is None or sha256 in index_builtin_packs() else self._get_uploaded(sha256)
        return loaded if isinstance(loaded, FaceEmbedder) else None

    def get_dictionary_base(self) -> PhotoPipeline:
        """Return the pipeline whose fits all dictionaries packs are trained on and applied to."""
        return self._get_builtin(_DICTIONARY_FACE_PACK)

    def _get_uploaded(self, sha256: str) -> PhotoPipeline | FaceEmbedder:
        with self._lock:
            if sha256 not in self._uploaded:
                raise PackMissingError("This replica has not loaded that pack. Upload it, then retry.")
            self._uploaded.move_to_end(sha256)
            return self._uploaded[sha256]

    def _create_scan_pipeline(self, sha256: str | None) -> "ScanPipeline":
        from depth_service.pipelines.scans import ScanPipeline  # slow to import, and photos do not need it

        return ScanPipeline(self.get_pipeline(sha256).pack)

    def _create_pipeline(self, pack: Pack, *, is_trusted: bool) -> PhotoPipeline:
        match pack.manifest.kind:
            case "face":
                pipeline = PhotoPipeline.from_pack(self._sessions, FacePack.from_pack(pack), is_trusted=is_trusted)
                return replace(pipeline, find_embedder=self.builtin_embedder.find)
            case "dictionaries":
                from depth_service.sparse_coding.method import DictionaryMethod  # slow to import, and rarely used

                base = self.get_dictionary_base()
                return replace(base, dictionaries=DictionaryMethod(pack, base.pack.template))
            case kind:
                raise InvalidRequestError(f"The pack's kind is '{kind}'; fitting needs 'face' or 'dictionaries'.")

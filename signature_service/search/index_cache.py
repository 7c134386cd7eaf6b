"""A replica's LRU cache of gallery indexes, bounded by count and by memory."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from rilievo.errors import NotFoundError, UnavailableError
from signature_service.search.index import GalleryIndex
from signature_service.storage.store import GalleryStore

MAX_VECTOR_BYTES = 2 << 30
MAX_GALLERIES = 64


class IndexCache:
    """Loads each index on first use, and owns the thread that refits models in the background."""

    def __init__(self, store: GalleryStore) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._loaded: OrderedDict[int, GalleryIndex] = OrderedDict()
        self._executor = ThreadPoolExecutor(1, "rilievo-refit")

    @contextmanager
    def synchronize(self, gallery_id: int) -> Iterator[GalleryIndex]:
        """Yield the gallery's index, locked and up to date. Least recently used indexes are evicted first."""
        with self._lock:
            index = self._loaded.pop(gallery_id, None) or GalleryIndex(self._store, gallery_id, self._executor)
            self._loaded[gallery_id] = index
            while len(self._loaded) > 1 and (
                len(self._loaded) > MAX_GALLERIES
                or sum(cached.vectors.size_bytes for cached in self._loaded.values()) > MAX_VECTOR_BYTES
            ):
                self._loaded.popitem(last=False)
        with index.synchronize():
            yield index

    @contextmanager
    def synchronize_by_name(self, gallery_name: str) -> Iterator[GalleryIndex]:
        """Like `synchronize`. The id is read from the database only if no loaded index still has that name."""
        with self._lock:
            loaded_id = next((key for key, index in self._loaded.items() if index.gallery_name == gallery_name), None)
        with ExitStack() as stack:
            index = None
            if loaded_id is not None:
                try:
                    index = stack.enter_context(self.synchronize(loaded_id))
                except NotFoundError:  # another replica erased it, and may have created a new one
                    self.evict_index(loaded_id)
            if index is None:
                with self._store.begin_read() as connection:
                    gallery_id = self._store.get_gallery(connection, gallery_name).id
                index = stack.enter_context(self.synchronize(gallery_id))
            yield index

    def evict_index(self, gallery_id: int) -> None:
        """Remove the gallery's index, if it is loaded."""
        with self._lock:
            self._loaded.pop(gallery_id, None)

    def sync_gallery(self, gallery_name: str) -> None:
        """Remove erased data from the loaded indexes of `gallery_name`, without refitting."""
        with self._lock:
            loaded = [(key, index) for key, index in self._loaded.items() if index.gallery_name == gallery_name]
        for gallery_id, index in loaded:
            try:
                with index.synchronize():
                    pass
            except (NotFoundError, UnavailableError):
                self.evict_index(gallery_id)

    def apply_erasures(self) -> None:
        """Apply the erasures of all replicas to every loaded index, including those that receive no searches."""
        with self._lock:
            loaded = list(self._loaded.items())
        for gallery_id, index in loaded:
            try:
                with index.synchronize():
                    index.replace_discarded_fit()
            except NotFoundError:
                self.evict_index(gallery_id)
            except UnavailableError:
                return

    def close(self) -> None:
        """Cancel queued refits, and wait for a running one."""
        self._executor.shutdown(cancel_futures=True)

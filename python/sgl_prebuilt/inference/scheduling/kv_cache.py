"""The paged KV cache: its memory, and which pages are in use."""

import itertools
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from sgl_prebuilt.inference.checkpoint.config import ModelConfig

#: The prefix cache's key for a full page: the serial number of the previous page's entry, and this
#: page's tokens. The previous page's index would not do, since that page may be reused.
_Content = tuple[int, tuple[int, ...]]


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize


def allocate_cache(
    config: ModelConfig, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's key and value cache. Uninitialised: no slot is read before it is written."""
    # Stored head first, so that attention reads a head's part of a page contiguously.
    shape = (config.layers, 2, pages, config.kv_heads, page_size, config.head_dim)
    cache = torch.empty(shape, dtype=dtype, device=device).transpose(3, 4)
    return [(keys, values) for keys, values in cache]


class PagePool:
    """Reference-counts the pages. Sequences with a common prefix share its full pages.

    An unreferenced full page stays in the prefix cache, and is evicted least recently used first.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._untouched = iter(range(pages))
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._page_of: dict[_Content, int] = {}
        #: By page, its content and that content's serial number.
        self._entries: dict[int, tuple[_Content, int]] = {}
        self._serials = itertools.count(1)

    @property
    def free(self) -> int:
        return self.pages - len(self._holders)

    def take(self) -> int:
        page = self._blank.pop() if self._blank else next(self._untouched, None)
        if page is None:
            if not self._idle:
                raise RuntimeError("the KV cache has no free page")
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._holders[page] = 1
        return page

    def take_for(self, tokens: Sequence[int], spare: int = 0) -> tuple[list[int], int] | None:
        """Allocates pages for `tokens`. Returns them, and how many tokens were cache hits.

        Returns None, and allocates nothing, if that would leave fewer than `spare` pages free.
        """
        pages, serial, size = [], 0, self.page_size
        for end in range(size, len(tokens) + 1, size):
            page = self._page_of.get((serial, tuple(tokens[end - size : end])))
            if page is None:
                break
            pages.append(page)
            serial = self._entries[page][1]
        shared, total = len(pages), -(-len(tokens) // size)
        if total - sum(page in self._holders for page in pages) + spare > self.free:
            return None
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        pages += [self.take() for _ in range(total - shared)]
        self._publish(pages, tokens)
        return pages, shared * size

    def release(self, pages: Sequence[int], written: Sequence[int] = ()) -> None:
        """`written` is the tokens whose KV is in the pages. Only their full pages stay cached."""
        self._publish(pages, written)
        kept = len(written) // self.page_size
        # From the end, so that a page is never evicted before one that follows it.
        for index in reversed(range(len(pages))):
            page = pages[index]
            if holders := self._holders.pop(page) - 1:
                self._holders[page] = holders
            elif index < kept and page in self._entries:
                self._idle[page] = None
            else:
                self._forget(page)
                self._blank.append(page)

    def forget_idle(self) -> None:
        while self._idle:
            page, _ = self._idle.popitem()
            self._forget(page)
            self._blank.append(page)

    def _publish(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        size, serial = self.page_size, 0
        for index, page in enumerate(pages[: len(tokens) // size]):
            if page not in self._entries:
                content = serial, tuple(tokens[index * size : (index + 1) * size])
                twin = self._page_of.setdefault(content, page)
                if twin == page:
                    self._entries[page] = content, next(self._serials)
                page = twin
            serial = self._entries[page][1]

    def _forget(self, page: int) -> None:
        if entry := self._entries.pop(page, None):
            del self._page_of[entry[0]]

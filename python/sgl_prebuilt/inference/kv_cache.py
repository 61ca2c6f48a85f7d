"""The paged KV cache: its memory, and which pages are in use."""

import itertools
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sgl_prebuilt.inference.config import ModelConfig

#: A full page is known by its tokens and the serial number of the content before them. Not by
#: that content's page, which may come to hold something else.
_Content = tuple[int, tuple[int, ...]]


def bytes_per_token(config: ModelConfig, dtype: torch.dtype) -> int:
    return 2 * config.layers * config.kv_heads * config.head_dim * dtype.itemsize


def allocate_cache(
    config: ModelConfig, pages: int, page_size: int, dtype: torch.dtype, device: torch.device
) -> list[tuple[Tensor, Tensor]]:
    """Each layer's key and value cache. Uninitialised: no slot is read before it is written."""
    # Stored head first, so that attention reads a head's part of a page as one run.
    shape = (config.layers, 2, pages, config.kv_heads, page_size, config.head_dim)
    cache = torch.empty(shape, dtype=dtype, device=device).transpose(3, 4)
    return [(keys, values) for keys, values in cache]


class PagePool:
    """Counts each page's holders. Sequences that start alike share their full pages.

    A full page that nobody holds stays as a prefix cache, until it is the oldest and one is needed.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._untouched = iter(range(pages))
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._holders: dict[int, int] = {}
        self._known: dict[_Content, tuple[int, int]] = {}  # (page, serial number)
        self._content_of: dict[int, _Content] = {}
        self._serials = itertools.count(1)

    @property
    def free(self) -> int:
        return self.pages - len(self._holders)

    def take(self) -> int:
        if not self.free:
            raise RuntimeError("the KV cache has no free page")
        page = self._blank.pop() if self._blank else next(self._untouched, None)
        if page is None:
            page, _ = self._idle.popitem(last=False)
            self._forget(page)
        self._holders[page] = 1
        return page

    def take_for(self, tokens: Sequence[int], spare: int = 0) -> tuple[list[int], int] | None:
        """Pages for `tokens`, and how many tokens the shared ones hold already.

        None, with nothing taken, if that would leave fewer than `spare` pages free.
        """
        pages, serial = [], 0
        for chunk in self._full_chunks(tokens):
            if (serial, chunk) not in self._known:
                break
            page, serial = self._known[serial, chunk]
            pages.append(page)
        shared, total = len(pages), -(-len(tokens) // self.page_size)
        if total - sum(page in self._holders for page in pages) + spare > self.free:
            return None
        for page in pages:
            self._idle.pop(page, None)
            self._holders[page] = self._holders.get(page, 0) + 1
        pages += [self.take() for _ in range(total - shared)]
        self._publish(pages, tokens)
        return pages, shared * self.page_size

    def release(self, pages: Sequence[int], written: Sequence[int] = ()) -> None:
        """`written` are the tokens whose keys and values are in the pages; the rest is not kept."""
        self._publish(pages, written)
        # From the end, so that a page is never evicted before one that follows it.
        for index, page in reversed(list(enumerate(pages))):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                if index < len(written) // self.page_size and page in self._content_of:
                    self._idle[page] = None
                else:
                    self._forget(page)
                    self._blank.append(page)

    def _publish(self, pages: Sequence[int], tokens: Sequence[int]) -> None:
        serial = 0
        for page, chunk in zip(pages, self._full_chunks(tokens), strict=False):
            content = serial, chunk
            if content not in self._known:
                self._forget(page)
                self._known[content], self._content_of[page] = (page, next(self._serials)), content
            serial = self._known[content][1]

    def _forget(self, page: int) -> None:
        if page in self._content_of:
            del self._known[self._content_of.pop(page)]

    def _full_chunks(self, tokens: Sequence[int]) -> Iterator[tuple[int, ...]]:
        size = self.page_size
        return (tuple(tokens[end - size : end]) for end in range(size, len(tokens) + 1, size))

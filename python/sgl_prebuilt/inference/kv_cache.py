"""The paged KV cache: its memory, and which pages are in use."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from sgl_prebuilt.inference.config import ModelConfig

#: A full page is known by the page before it and its own tokens.
_Content = tuple[int | None, tuple[int, ...]]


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
    """Counts each page's holders. Live sequences that start alike share their full pages."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self._returned: list[int] = []
        self._holders: dict[int, int] = {}
        self._page_of: dict[_Content, int] = {}
        self._content_of: dict[int, _Content] = {}

    @property
    def free(self) -> int:
        return self.pages - len(self._holders)

    def take(self) -> int:
        if not self.free:
            raise RuntimeError("the KV cache has no free page")
        # With none returned, the held pages are exactly the first ones.
        page = self._returned.pop() if self._returned else len(self._holders)
        self._holders[page] = 1
        return page

    def take_for(self, tokens: Sequence[int], spare: int = 0) -> tuple[list[int], int] | None:
        """Pages for `tokens`, and how many tokens the shared ones hold already.

        None, with nothing taken, if that would leave fewer than `spare` pages free.
        """
        size = self.page_size
        chunks = [tuple(tokens[i : i + size]) for i in range(0, len(tokens), size)]
        pages: list[int] = []
        for chunk in chunks:
            page = self._page_of.get((pages[-1] if pages else None, chunk))
            if page is None:
                break
            pages.append(page)
        shared = len(pages)
        if len(chunks) - shared + spare > self.free:
            return None
        for page in pages:
            self._holders[page] += 1
        for chunk in chunks[shared:]:
            content, page = (pages[-1] if pages else None, chunk), self.take()
            if len(chunk) == size:
                self._page_of[content], self._content_of[page] = page, content
            pages.append(page)
        return pages, shared * size

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if self._holders[page] == 0:
                del self._holders[page]
                self._returned.append(page)
                if page in self._content_of:
                    del self._page_of[self._content_of.pop(page)]

import itertools

from hypothesis import given, settings, strategies as st

from sgl_prebuilt.inference.requests.request import Request
from sgl_prebuilt.inference.requests.sampling_params import SamplingParams
from sgl_prebuilt.inference.scheduling.kv_cache import PagePool
from sgl_prebuilt.inference.scheduling.scheduler import Scheduler

# With two token values, many prompts start alike.
jobs = st.lists(st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=12), st.integers(0, 12)))


@given(
    jobs,
    st.sets(st.integers(0, 20), max_size=3),
    st.integers(1, 5),
    st.integers(0, 6),
    st.integers(1, 6),
    st.integers(1, 16),
)
@settings(max_examples=300)
def test_every_request_finishes_and_reads_only_its_own_history(
    jobs, aborts, page_size, spare, max_running, chunk
):
    pool = PagePool(-(-24 // page_size) + spare, page_size)
    scheduler = Scheduler(pool, max_running, chunk)
    requests = [Request(prompt, SamplingParams(), new, frozenset(), None) for prompt, new in jobs]
    late = requests[1::2]  # these arrive while steps are running
    for request in requests[::2]:
        scheduler.add(request)

    cache = {}  # what a slot's key depends on: all the tokens up to it

    def launch(step):
        if step is None:
            return None
        assert len(step.requests) <= max_running
        assert not step.prefill or sum(end - start for start, end in step.spans) <= chunk
        for request, (start, end) in zip(step.requests, step.spans, strict=True):
            tokens = request.tokens + [sum(request.tokens) % 2] * step.chained
            slots = [(request.pages[i // page_size], i % page_size) for i in range(end)]
            for i in range(max(start, request.shared_tokens), end):
                cache[slots[i]] = tokens[: i + 1]
            assert [cache[slot] for slot in slots] == [tokens[: i + 1] for i in range(end)]
        return step

    ahead, steps, aborted = None, itertools.count(), []
    while (step := ahead or launch(scheduler.next_step())) or late:
        if step is None:
            scheduler.add(late.pop())
            continue
        ahead = launch(scheduler.step_after(step))
        for request, (_, end) in zip(step.requests, step.spans, strict=True):
            if end == len(request.tokens) and not request.finish_reason:
                request.append(sum(request.tokens) % 2)
        if (number := next(steps)) in aborts:  # perhaps part-way through its prompt
            aborted.append((ahead or step).requests[-1])
            aborted[-1].abort()
        if late and number % 2:
            scheduler.add(late.pop())
    assert all(
        r.generated == new or r in aborted for r, (_, new) in zip(requests, jobs, strict=True)
    )
    assert pool.free == pool.pages


def test_a_prefill_is_ready_before_the_step_ahead_of_it_has_its_results():
    scheduler = Scheduler(PagePool(16, 2), 4, 4)
    first, second = (Request([n] * 6, SamplingParams(), 9, frozenset(), None) for n in (1, 2))
    scheduler.add(first)
    step = scheduler.step_after(scheduler.next_step())
    assert step.spans == [(4, 6)] and scheduler.step_after(step) is None
    first.append(1)
    decoding = scheduler.next_step()
    scheduler.add(second)
    step = scheduler.step_after(decoding)
    assert step.prefill and step.requests == [second]


def test_a_shared_page_lives_until_its_last_holder_leaves():
    pool = PagePool(4, 2)
    first, _ = pool.take_for([1, 2, 3, 4, 5])
    second, shared = pool.take_for([1, 2, 3, 4, 6])
    assert (second[:2], shared, pool.free) == (first[:2], 4, 0)
    assert pool.take_for([1, 2, 9]) is None
    pool.release(first)
    assert pool.free == 1
    pool.release(second)
    assert pool.free == 4 and pool.take_for([1, 2])[1] == 0


def test_written_pages_stay_until_they_are_the_oldest_and_are_needed():
    pool = PagePool(5, 2)
    for tokens in ([1, 2, 3, 4], [5, 6, 7, 8]):
        pool.release(pool.take_for(tokens)[0], tokens)
    assert pool.free == 5
    pool.release(pool.take_for([9] * 4)[0])  # takes the blank page, and the oldest sequence's last
    for tokens, cached in (([5, 6, 7, 8], 4), ([1, 2, 3, 4], 2), ([9] * 4, 0)):
        pages, shared = pool.take_for(tokens)
        assert shared == cached
        pool.release(pages, tokens)

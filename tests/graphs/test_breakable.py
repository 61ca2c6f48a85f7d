import threading

import pytest
import torch

import sgl_prebuilt as sp

gpu = pytest.mark.gpu
pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly for these")


@sp.eager_break
def keep_the_largest(x):
    """How many it keeps depends on the data, and is read on the host."""
    count = int((x[:, 0] > 0).sum())
    kept = torch.zeros_like(x)
    kept[:count] = x[x[:, 0] > 0]
    return kept, "unchanged"


class Net:
    def __init__(self, device="cuda"):
        self.weight = torch.randn(64, 64, device=device) / 8
        self.python_calls = 0

    def __call__(self, x, *, layers=3, spoil=None):
        self.python_calls += 1
        for _ in range(layers):
            x = keep_the_largest(sp.rmsnorm(x @ self.weight, self.weight[0]))[0] + x
        if spoil:
            spoil(x)
        return {"out": x.tanh(), "layers": layers}


def check(graphed, net, rows, **options):
    x = torch.randn(rows, 64, device=net.weight.device)
    calls = net.python_calls
    actual = graphed(x, **options)
    replayed = net.python_calls == calls
    expected = net(x, **options)
    assert torch.equal(actual["out"], expected["out"]) and actual["layers"] == expected["layers"]
    return replayed


def test_on_the_cpu_it_is_the_function():
    net = Net("cpu")
    graphed = sp.BreakableGraph(net)
    assert [check(graphed, net, 8) for _ in range(3)] == [False] * 3
    with pytest.raises(ValueError, match="max_graphs must be a whole number"):
        sp.BreakableGraph(net, max_graphs=-1)


@gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_replay_equals_eager_across_signatures(mode):
    net = Net()
    graphed = sp.BreakableGraph(net)
    with mode():
        for round_ in range(6):
            for rows, layers in ((8, 3), (200, 3), (8, 1), (33, 0)):
                assert check(graphed, net, rows, layers=layers) == (round_ >= 2)
    assert graphed.graph_count == 4


@gpu
def test_results_outlive_later_calls_and_changed_arguments_are_written_back():
    def step(x, residual, counter):
        sp.fused_add_rmsnorm(x, residual, torch.ones_like(x[0]))
        counter += 1
        return 2 * x

    graphed, kept = sp.BreakableGraph(step), []
    for _ in range(5):
        ours = [*torch.randn(2, 4, 64, device="cuda"), torch.zeros(1, device="cuda")]
        theirs = [tensor.clone() for tensor in ours]
        kept.append(((graphed(*ours), *ours), (step(*theirs), *theirs)))
    assert all(all(map(torch.equal, *pair)) for pair in kept)


@gpu
def test_breaks_first_last_and_in_place_run_once_a_call():
    seen = []

    @sp.eager_break
    def note(x):
        seen.append(x.sum().item())
        return x.add_(1)

    def function(x):
        y = note(note(x.clone()))
        note(y[:1])
        return note(2 * y)

    graphed = sp.BreakableGraph(function)
    results = [graphed(torch.full((2,), float(i), device="cuda")).tolist() for i in range(4)]
    assert results == [[2 * i + 7, 2 * i + 5] for i in range(4)]
    assert seen == [s for i in range(4) for s in (2 * i, 2 * i + 2, i + 2, 4 * i + 10)]


def raise_when_capturing(x):
    if torch.cuda.is_current_stream_capturing():
        raise KeyError("not now")


def swallow_a_failed_sync(x):
    try:
        x.sum().item()
    except RuntimeError:
        return


@gpu
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: x.sum().item(),
        lambda x: torch.cuda.synchronize(),
        raise_when_capturing,
        swallow_a_failed_sync,
    ],
)
def test_a_failed_capture_leaves_the_process_healthy(spoil, first):
    net = Net()
    graphed = sp.BreakableGraph(net)
    for _ in range(0 if first else 2):
        check(graphed, net, 8)
    check(graphed, net, 8, spoil=spoil)
    with pytest.warns(RuntimeWarning, match="Net runs eagerly for these arguments: its capture"):
        check(graphed, net, 8, spoil=spoil)
    assert not check(graphed, net, 8, spoil=spoil)

    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    torch.cuda.empty_cache()
    assert torch.rand(4, device="cuda").cpu().pin_memory().max() < 1
    assert [check(graphed, net, rows) for rows in (8, 16) * 3][-2:] == [True, True]
    plain, noise = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    with torch.cuda.graph(plain):
        noise.uniform_(1, 2)
    plain.replay()
    assert noise.min() >= 1


@gpu
def test_a_break_whose_shape_or_value_changes_is_not_replayed_wrongly():
    positives = sp.eager_break(lambda x: x[x > 0])
    count = sp.eager_break(lambda x: int((x > 0).sum()))
    for function in (lambda x: 2 * positives(x + 0), lambda x: x * count(x + 0)):
        graphed, x = sp.BreakableGraph(function), torch.tensor([1.0, -1, 2], device="cuda")
        for _ in range(3):
            graphed(x)
        with pytest.warns(RuntimeWarning, match="returned other shapes or values than at capture"):
            assert torch.equal(graphed(-x), function(-x))
        assert torch.equal(graphed(x), function(x))


@gpu
def test_the_number_of_graphs_is_bounded():
    net = Net()
    graphed = sp.BreakableGraph(net, max_graphs=2)
    replayed = [[check(graphed, net, rows) for rows in (1, 2, 3, 4)] for _ in range(3)]
    assert (replayed[-1], graphed.graph_count) == ([True, True, False, False], 2)
    graphed.reset()
    assert (graphed.graph_count, graphed.memory_bytes) == (0, 0)


@gpu
def test_their_memory_is_bounded_and_does_not_grow_with_the_breaks():
    net, limit, rows = Net(), 2**27, 2**15  # an activation has 8 MiB
    graphed = sp.BreakableGraph(net, max_bytes=limit)
    assert [check(graphed, net, rows, layers=40) for _ in range(3)][-1]
    assert 0 < graphed.memory_bytes <= limit
    graphed.reset()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    check(graphed, net, 16 * rows)
    with pytest.warns(RuntimeWarning, match="more than max_bytes"):
        check(graphed, net, 16 * rows)
    assert not check(graphed, net, 16 * rows)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < limit


@gpu
def test_gradients_and_cpu_tensors_run_eagerly():
    layer = torch.nn.Linear(4, 4).cuda()
    graphed, x = sp.BreakableGraph(lambda x, gain=1: layer(x) * gain), torch.ones(4, device="cuda")
    assert all(graphed(x).requires_grad for _ in range(3))
    with torch.no_grad():
        for gain in range(3):
            assert torch.equal(graphed(x, torch.tensor(gain)), layer(x) * gain)
    assert graphed.graph_count == 0


@gpu
def test_threads_on_their_own_streams_share_one():
    net, wrong = Net(), []
    graphed = sp.BreakableGraph(net)
    inputs = torch.randn(3, 30, 16, 64, device="cuda")
    expected = [[net(x)["out"] for x in group] for group in inputs]
    for _ in range(2):
        graphed(inputs[0, 0])
    torch.cuda.synchronize()

    def work(group, outputs):
        with torch.cuda.stream(torch.cuda.Stream()):
            results = [graphed(x)["out"] for x in group]
            wrong.append(not all(map(torch.equal, results, outputs)))

    threads = [
        threading.Thread(target=work, args=pair) for pair in zip(inputs, expected, strict=True)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 3


@gpu
def test_an_output_that_the_capture_left_as_it_was_is_still_written():
    graphed = sp.BreakableGraph(lambda out, x: sp.silu_and_mul(x, out=out))
    out = torch.zeros(1, 8, device="cuda")
    for value in (1.0, 1.0, 5.0, 7.0):
        x = torch.full((1, 16), value, device="cuda")
        graphed(out, x)
        assert torch.equal(out, sp.silu_and_mul(x))
    assert graphed.graph_count == 1


@gpu
def test_arguments_that_share_memory_or_are_expanded():
    graphed = sp.BreakableGraph(lambda a, b: (a.add_(1), b + 0)[1])
    for _ in range(3):
        x, one = torch.zeros(4, device="cuda"), torch.ones(1, device="cuda").expand(4)
        assert graphed(x, x).tolist() == graphed(x.clone(), one).tolist() == [1] * 4
    assert graphed.graph_count == 1


@gpu
def test_a_graph_within_anothers_break():
    inner = sp.BreakableGraph(torch.sin)
    middle = sp.eager_break(lambda x: inner(x))
    outer = sp.BreakableGraph(lambda x: 2 * middle(x + 1))
    for x in torch.randn(5, 8, device="cuda"):
        assert torch.equal(outer(x), 2 * (x + 1).sin())
    assert (outer.graph_count, inner.graph_count) == (1, 1)

import itertools

import pytest
import torch
from hypothesis import given, strategies as st

import sgl_prebuilt as sp
from sgl_prebuilt.inference.requests.vision import SmolVlmTower
from sgl_prebuilt.serving.transport.choice import Machine, choose_transport, describe_machine
from sgl_prebuilt.serving.transport.ledger import ALIGNMENT, Ledger
from sgl_prebuilt.serving.transport.memory import FabricMemory, IpcMemory, VmmMemory, memory_for
from sgl_prebuilt.serving.transport.parcels import Sender
from support.feature_consumer import HostMemory, consumers, fingerprint, holdings

MIB = 2**20


class NotOptedIn:
    pass


def test_the_choice_table():
    flags = (False, True)
    for model, cuda, nodes, mnnvl, imex in itertools.product(
        (None, NotOptedIn, SmolVlmTower), flags, (1, 2), flags, flags
    ):
        machine = Machine("" if cuda else "no GPU", nodes, mnnvl, imex)
        if model is None or not cuda:
            expected, possible = "cpu", {"cpu"}
        elif nodes == 1:
            expected, possible = "cuda_ipc", {"cpu", "cuda_ipc", "cuda_vmm"}
        elif mnnvl and imex and model is SmolVlmTower:
            expected, possible = "cuda_vmm", {"cpu", "cuda_vmm"}
        else:
            expected, possible = "cpu", {"cpu"}
        choice = choose_transport("auto", model, machine)
        assert choice.transport == expected and choice.reason
        for name in ("cpu", "cuda_ipc", "cuda_vmm"):
            if name in possible:
                choice = choose_transport(name, model, machine)
                assert choice.transport == name
                fabric = memory_for(name, choice.fabric) is FabricMemory
                assert fabric == (name == "cuda_vmm" and nodes == 2)
            else:
                with pytest.raises(ValueError, match=rf"{name} cannot work: \S+"):
                    choose_transport(name, model, machine)


actions = st.lists(
    st.tuples(st.just("reserve"), st.integers(1, 1500), st.sets(st.integers(0, 2), min_size=1))
    | st.tuples(st.just("acknowledge"), st.integers(0, 12), st.integers(0, 3))
    | st.tuples(st.just("abandon"), st.integers(0, 2), st.none()),
    max_size=40,
)


@given(actions)
def test_slices_never_overlap_and_the_pool_becomes_whole_again(actions):
    ledger, held, names = Ledger(16 * ALIGNMENT), {}, itertools.count()
    for action, first, second in actions:
        if action == "reserve":
            name = next(names)
            if (start := ledger.reserve(name, first, second, requested=8)) is not None:
                span = set(range(start, start + first))
                assert max(span) < 16 * ALIGNMENT and all(not span & s for s, _ in held.values())
                held[name] = span, set(second)
        elif action == "acknowledge":
            ledger.acknowledge(first, second)
            held.get(first, (None, set()))[1].discard(second)
        else:
            ledger.abandon(first)
            for _, pending in held.values():
                pending.discard(first)
        held = {name: entry for name, entry in held.items() if entry[1]}
        assert len(ledger) == len(held)
    for consumer in range(3):
        ledger.abandon(consumer)
    assert ledger.reserve(-1, 16 * ALIGNMENT, [0]) == 0


def test_fewer_acknowledgements_may_be_asked_for():
    ledger = Ledger(ALIGNMENT)
    ledger.reserve(0, 1, [0, 1, 2], requested=1)
    ledger.abandon(0)
    assert len(ledger) == 1  # a death is no reading
    ledger.acknowledge(0, 2)
    assert len(ledger) == 0


@pytest.fixture(scope="module")
def processes():
    with consumers(4, "cpu") as started:
        yield started


@pytest.fixture(
    params=[HostMemory, *(pytest.param(m, marks=pytest.mark.gpu) for m in (IpcMemory, VmmMemory))]
)
def memory(request):
    return request.param


@pytest.fixture
def device(memory):
    return "cpu" if memory is HostMemory else "cuda"


@pytest.fixture
def readers(processes, device):
    for consumer in processes:
        consumer.ask(device)
    return processes


@pytest.fixture
def sender(memory, readers):
    sender = Sender(memory, 4 * MIB)
    yield sender
    unmap_pool(sender, readers)
    assert sender.describe()["pool_bytes"] == 0


def unmap_pool(sender, readers):
    for number, unmap in sender.release_pool().items():
        assert sender.describe()["pool_bytes"] > 0
        readers[number].ask(unmap)
        sender.acknowledge(unmap.name, number)


def test_the_pool_and_cpu_carry_identical_bytes(sender, readers, device):
    every_half = torch.arange(2**16, device=device).short().view(torch.bfloat16)
    tensors = [every_half, torch.randn(3, 577, device=device).T, every_half[:0], every_half[7]]
    for tensor, way in itertools.product(tensors, (sender, Sender(None, MIB))):
        parcel = way.pack(tensor, [0])
        assert readers[0].open(parcel) == fingerprint(tensor)
        way.acknowledge(parcel.name, 0)
    assert sender.describe()["by_pool"] == 3


def test_a_slice_is_recycled_after_the_last_of_its_real_consumers(sender, readers, device):
    tensor = torch.randn(MIB, device=device)  # the whole pool
    parcel = sender.pack(tensor, range(4), requested=8)
    for number, reader in enumerate(readers):
        # Were the slice free, this would overwrite it. The pool is full, so it goes by cpu.
        other = sender.pack(-tensor, [number])
        assert isinstance(other.content, bytes) and reader.open(other) == fingerprint(-tensor)
        assert reader.open(parcel) == fingerprint(tensor)
        for _ in range(2):
            sender.acknowledge(parcel.name, number)
        assert sender.describe()["slices"] == (number < 3)
    again = sender.pack(-tensor, [0])
    assert again.content.offset == 0
    sender.abandon(0)


def test_ten_thousand_transfers_leak_nothing(sender, readers, device):
    source = torch.randn(8192, device=device)

    def transfer(size):
        parcel = sender.pack(source[:size], [0])
        assert readers[0].open(parcel)[1] == (size,)
        sender.acknowledge(parcel.name, 0)

    def state():
        return holdings(device), readers[0].ask(None), sender.describe()["slices"]

    def free():
        return torch.cuda.mem_get_info()[0] if device == "cuda" else 0

    transfer(1)
    before, free_before = state(), free()
    for size in torch.randint(1, 8192, (10_000,)).tolist():
        transfer(size)
    assert state() == before and sender.describe()["by_cpu"] == 0
    # The driver may take 64 kB for itself. A leak of 256 bytes a transfer would be 2.5 MB.
    assert free_before - free() < MIB


def test_an_idle_pool_takes_no_memory(memory, readers, device):
    def free():
        return torch.cuda.mem_get_info()[0] if device == "cuda" else None

    tensor = torch.randn(64, device=device)
    readers[0].open(Sender(None, 0).pack(tensor, [0]))  # so that it has its own memory already
    before, sender = free(), Sender(memory, 256 * MIB)
    for _ in range(2):
        assert (free(), sender.describe()["pool_bytes"]) == (before, 0)
        parcel = sender.pack(tensor, [0])
        assert readers[0].open(parcel) == fingerprint(tensor)
        assert before is None or before - free() >= 256 * MIB
        assert sender.release_pool() == {}  # not while a slice is held
        sender.acknowledge(parcel.name, 0)
        unmap_pool(sender, readers)
    assert free() == before


@pytest.mark.gpu
def test_a_machine_without_an_imex_channel():
    gpu = torch.device("cuda", 0)
    machine = describe_machine(gpu, [gpu], nodes=2)
    if machine.imex:
        pytest.skip("this machine has one")
    assert choose_transport("auto", SmolVlmTower, machine).transport == "cpu"
    with pytest.raises(sp.DriverError, match=r"cuMem\w+ failed with CUDA_ERROR_NOT_"):
        FabricMemory(gpu, MIB)

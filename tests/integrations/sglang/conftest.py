import importlib.util

import pytest

from support.sglang_engines import NEWEST, OLDEST, Engines

ON_CPU = [NEWEST, pytest.param(OLDEST, marks=pytest.mark.slow)]
INSTALLED = pytest.param(
    None,
    id="cuda",
    marks=[
        pytest.mark.gpu,
        pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs sglang"),
    ],
)


@pytest.fixture(scope="session")
def started(tmp_path_factory, request):
    engines = {}

    def of(release):
        if release not in engines:
            engines[release] = Engines(tmp_path_factory.mktemp("sglang"), release)
            request.addfinalizer(engines[release].close)
        return engines[release]

    return of


@pytest.fixture(params=[*ON_CPU, INSTALLED])
def engines(started, request):
    return started(request.param)


@pytest.fixture(params=ON_CPU)
def cpu_engines(started, request):
    return started(request.param)


@pytest.fixture(params=[INSTALLED])
def gpu_engines(started):
    return started(None)

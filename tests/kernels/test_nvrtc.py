"""Every kernel builds for old and new cards, and the hot ones build well."""

import re
import runpy
import subprocess
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

from gpugnok.kernels.common import columns, sampling
from gpugnok.kernels.emulator import execution
from gpugnok.kernels.kmeans import lloyd as kmeans
from gpugnok.kernels.runtime import nvrtc
from gpugnok.kernels.runtime.kernel import CUDA_FOLDER, specialise
from tests.support.hot_passes import gradient, gram, lloyd, run_emulated, scores

pytestmark = pytest.mark.host_only

SINGLE, DOUBLE = np.dtype("float32"), np.dtype("float64")
# The oldest, the newest, and the two whose registers are counted. Sources differ only at sm_80.
ARCHITECTURES = (75, 80, 90, 120)


# Each module in tests/support/builds lists a family's kernels, at benchmark shapes and hard ones.
FAMILIES = {
    path.stem: runpy.run_path(str(path))
    for path in sorted(Path(__file__).parents[1].glob("support/builds/[!_]*.py"))
}


@pytest.fixture(autouse=True)
def needs_nvrtc(missing_tool):
    try:
        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        missing_tool(f"NVRTC does not load: {error}")


def test_every_source_is_listed():
    listed = [[*family["BENCHMARKED"], *family["AWKWARD"]] for family in FAMILIES.values()]
    assert {k.source for kernels in listed for k in kernels} == set(CUDA_FOLDER.glob("*/*.cu"))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_kernels_build_cleanly_and_do_not_spill_at_the_benchmarks_shapes(architecture, family):
    benchmarked, awkward = FAMILIES[family]["BENCHMARKED"], FAMILIES[family]["AWKWARD"]
    # Every source is built for each of them; further shapes of it for the oldest and for an H100.
    kernels = [*benchmarked, *awkward]
    if architecture not in (75, 90):
        sources = {kernel.source for kernel in benchmarked}
        kernels = [*benchmarked, *(kernel for kernel in awkward if kernel.source not in sources)]
    for kernel in kernels:
        build = nvrtc.build(kernel, architecture, "--ptxas-options=-v")
        assert build.cubin.startswith(b"\x7fELF")
        assert "warning" not in build.log, build.log
        if kernel in benchmarked and architecture in (80, 90):
            assert not uses_local_memory(build), build.log


def uses_local_memory(build):
    return set(re.findall(r"(\d+) bytes (?:stack frame|spill)", build.log)) != {"0"}


HOT_PASSES = {
    "kmeans": [lloyd(8), lloyd(256)],
    "gram": [gram(0), gram(1)],
    "logistic": [gradient(2), gradient(10)],
    "scores": [scores(2), scores(10)],
}


@pytest.mark.parametrize("name", HOT_PASSES)
@pytest.mark.parametrize("width", [4, 32, 128, 768])
def test_hot_kernels_do_not_spill_at_any_width(name, width, monkeypatch):
    # The launchers choose the kernels, which are noted and not run.
    kernels = set()
    monkeypatch.setattr(execution, "execute", lambda kernel, *_: kernels.add(kernel) or 0)
    for build in HOT_PASSES[name]:
        run_emulated(build, 64, width)
    assert kernels
    for kernel in kernels:
        build = nvrtc.build(kernel, 90, "--ptxas-options=-v")
        assert not uses_local_memory(build), f"{kernel.shape}\n{build.log}"


@pytest.mark.parametrize(
    ("kernel", "architecture", "instruction"),
    [
        (kmeans.fused_kernel(8, 32, SINGLE, False), 90, r"LDGSTS\S*\.128"),
        (kmeans.fused_kernel(8, 7, SINGLE, False), 90, r"LDGSTS\S*\.128"),
        (kmeans.fused_kernel(8, 32, SINGLE, False), 75, r"LDG\S*\.128"),
        (kmeans.nearest_kernel(256, 32, SINGLE), 90, r"LDG\S*\.128"),
        (columns.ranges_kernel(32, SINGLE), 90, r"LDG\S*\.128"),
        (columns.spread_kernel(32, SINGLE), 90, r"LDG\S*\.128"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_rows_load_16_bytes_at_a_time_and_no_atomic_is_a_float(
    kernel, architecture, instruction, missing_tool
):
    folders = find_spec("nvidia").submodule_search_locations
    tools = [tool for folder in folders for tool in Path(folder).glob("*/bin/nvdisasm")]
    if not tools:
        missing_tool("nvidia-cuda-nvdisasm is not installed")
    cubin = nvrtc.cubin_file(kernel, architecture)
    code = subprocess.run(
        [tools[0], "-c", cubin], capture_output=True, text=True, check=True
    ).stdout
    assert len(re.findall(instruction, code)) >= 4
    assert not re.search(r"(ATOM|RED)\S*\.F(32|64)", code)


def test_a_compile_error_carries_the_log(tmp_path):
    source = tmp_path / "broken.cu"
    source.write_text(
        '#include "common/common.cuh"\nKERNEL broken(real* out) { *out = nonsense; }\n'
    )
    with pytest.raises(nvrtc.CompileError, match="nonsense"):
        nvrtc.build(specialise(source, SINGLE), 90)


def test_the_cache_tells_builds_apart_and_survives_an_unwritable_home(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    builds = [(SINGLE, 80), (SINGLE, 90), (DOUBLE, 90)]
    files = {nvrtc.cubin_file(sampling.take_kernel(dtype), target) for dtype, target in builds}
    assert len({file.read_bytes() for file in files}) == 3

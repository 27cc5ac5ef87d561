"""Settings, reports, progress and cancellation."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpugnok as gg
from gpugnok.config import current_config
from gpugnok.engine.progress import Callback, with_callback
from gpugnok.fallback.runtime.pool import share_out
from tests.support.samples import blobs, first_device

X = blobs(3000, 4, 8, spread=0.5)


@pytest.mark.host_only
def test_importing_is_lazy_and_training_needs_neither_cupy_nor_duckdb():
    script = (
        "import sys; import gpugnok as gg\n"
        "assert not {'numpy', 'numba', 'sklearn'} & set(sys.modules)\n"
        "sys.modules.update(cupy=None, cupy_backends=None, duckdb=None)\n"
        "print(gg.KMeans(2, device='cpu').fit([[0], [1], [9]]).inertia_)\n"
        "print(gg.KMeans(2, device='emulated').fit([[0], [1], [9]]).inertia_)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["0.5", "0.5"], done.stderr


def test_the_report(device):
    model = gg.KMeans(random_state=0, max_iter=3, partitions=2, device=device).fit(X)
    report = model.report_.to_dict()
    assert json.loads(json.dumps(report)) == report
    assert set(report) == {
        *("run_id", "algorithm", "rows", "iterations", "converged", "loss", "seconds"),
        *("shard_map_version", "partitions", "faults", "traffic"),
    }
    facts = [report[name] for name in ("algorithm", "rows", "iterations", "converged")]
    assert (facts, len(report["loss"])) == (["kmeans", 3000, 3, False], 3)
    assert [partition["rows"] for partition in report["partitions"]] == [2048, 952]
    assert all(0 < partition["seconds"] < report["seconds"] for partition in report["partitions"])
    assert report["traffic"]["passes"] == 2 + 6 + 3 + 1  # statistics, seeding, Lloyd, labels
    assert (report["traffic"]["launches"] == 0) == (device == "cpu")
    assert "3 (not converged)" in str(model.report_)
    assert model.set_params(max_iter=300).fit(X).report_.to_dict()["converged"]
    assert model.report_.to_dict()["run_id"] != report["run_id"]


def test_the_progress_bar_goes_to_standard_error(capsys):
    model = gg.KMeans(random_state=0, max_iter=3, verbose=True).fit(X)
    out, err = capsys.readouterr()
    assert out == ""
    assert f"3/3 loss {model.report_.to_dict()['loss'][-1]:.6g}" in err
    model.set_params(verbose=False).fit(X)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("by_interrupt", [False, True])
def test_a_run_stops_within_an_iteration_and_frees_its_device(by_interrupt, device, accelerator):
    seen, card = [], first_device(accelerator)
    before = card.held_bytes

    def on_iteration(progress):
        seen.append(progress.iteration)
        if progress.iteration == 2:
            if by_interrupt:
                raise KeyboardInterrupt
            other = threading.Thread(target=callback.cancel.set)
            other.start()
            other.join()

    callback, model = Callback(on_iteration), gg.KMeans(tol=0, random_state=0, device=device)
    stop = KeyboardInterrupt if by_interrupt else gg.TrainingCancelled
    with pytest.raises(stop) as caught, with_callback(callback):
        model.fit(X)
    assert seen == [1, 2]
    assert not hasattr(model, "cluster_centers_")
    assert caught.traceback  # which is held, as by a notebook, and must not hold the device
    assert card.held_bytes <= before


def test_an_error_on_any_thread_ends_the_pass_and_reaches_the_caller():
    both_running = threading.Barrier(2)

    def work(tasks):
        both_running.wait(30)
        if threading.current_thread() is not caller:
            raise MemoryError
        return list(tasks)

    caller = threading.current_thread()
    with pytest.raises(MemoryError):
        share_out(range(9), work, 2)


def test_a_context_overrides_the_process_for_its_own_thread_and_block():
    gg.set_config(threads=3)
    with gg.config_context(threads=5), gg.config_context(memory_limit=9):
        assert (current_config().threads, current_config().memory_limit) == (5, 9)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(current_config).result().threads == 3
    assert (current_config().threads, current_config().memory_limit) == (3, None)


@pytest.mark.parametrize(
    "settings", [{"on_fault": "ignore"}, {"threads": 0}, {"memory_limit": "1GB"}, {"thread": 2}]
)
def test_a_bad_setting_is_named_and_changes_nothing(settings):
    before = current_config()
    with pytest.raises(gg.InputError, match=next(iter(settings))):
        gg.set_config(**settings)
    assert current_config() == before


@pytest.mark.host_only
def test_passes_that_end_before_their_helpers_wake_start_no_more_threads():
    share_out(range(4), list, 4)
    before = threading.active_count()
    for _ in range(3000):
        share_out(range(4), list, 4)
    assert threading.active_count() <= before

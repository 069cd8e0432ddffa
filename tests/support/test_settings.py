"""Settings, from `Context` and from the environment."""

import asyncio
import os
import threading

import pytest

from treadle.support import cpus
from treadle.support import settings as module
from treadle.support.cpus import usable_cpus
from treadle.support.errors import DeviceError, SettingError
from treadle.support.settings import Context, Settings, parse_device, settings


@pytest.fixture
def from_environment(monkeypatch):
    def read(**variables):
        monkeypatch.setattr(os, "environ", variables)
        try:
            return module._from_environment.__wrapped__()
        finally:
            monkeypatch.undo()

    return read


def test_contexts_nest_and_restore_after_an_error():
    before = settings()
    with pytest.raises(KeyError), Context(DEBUG=2, THREADS=5):
        with Context(DEBUG="3", TARGET="AVX2"):
            assert settings() == before._replace(DEBUG=3, THREADS=5, TARGET="avx2")
        assert settings() == before._replace(DEBUG=2, THREADS=5)
        raise KeyError
    assert settings() == before


def test_a_context_decorates_a_recursive_function():
    @Context(THREADS=777)
    def threads(depth):
        return [*(threads(depth - 1) if depth else []), settings().THREADS]

    assert threads(2) == [777] * 3
    assert settings().THREADS != 777


def test_a_context_does_not_reach_a_running_thread():
    seen, entered = [], threading.Event()
    thread = threading.Thread(target=lambda: entered.wait() and seen.append(settings()))
    thread.start()
    with Context(THREADS=777):
        entered.set()
        thread.join()
    assert seen == [settings()]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"THREAD": 2}, "unknown setting THREAD. Did you mean THREADS"),
        ({"debug": 2}, "Did you mean DEBUG"),
        ({"COLOUR": 1}, "The settings are DEV, "),
        ({"THREADS": 0}, "THREADS must be an integer from 1 to 1024, got 0"),
        ({"DEBUG": 1.5}, "DEBUG must be an integer"),
        ({"TARGET": "mips"}, "one of host, amx"),
        ({"CACHE_DIR": 3}, "must be a path"),
        ({"DEV": "TPU"}, "unknown device 'TPU'"),
    ],
)
def test_a_bad_setting_says_what_was_expected(values, message):
    with pytest.raises(SettingError, match=message):
        Context(**values)


def test_devices_have_one_spelling():
    assert [parse_device(name) for name in ("cpu", "CPU:0", "Ref:02")] == ["CPU", "CPU", "REF:2"]
    for name in ("", "CPU:", "CPU:-1", "CPU:x", 0, None):
        with pytest.raises(DeviceError, match="unknown device"):
            parse_device(name)


def test_the_prefixed_variable_wins_and_a_foreign_bare_one_is_ignored(from_environment):
    defaults = Settings(THREADS=usable_cpus())
    assert from_environment(DEBUG="2", TREADLE_DEBUG="3", DEV="ref") == defaults._replace(DEBUG=3, DEV="REF")
    assert from_environment(DEBUG="app:*", DEV="true", THREADS="999", TREADLE_TARGET="") == defaults
    with pytest.raises(SettingError, match="THREADS must be"):
        from_environment(TREADLE_THREADS="many")


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
        ({"pod/cpu.max": "200000 100000\n", "pod/job:1/cpu.max": "max 100000\n", "cpu.max": "400000 100000\n"}, 2),
        ({"pod/job:1/cpu.max": "300000 100000\n", "other/cpu.max": "100000 100000\n"}, 3),
        ({"cpu/batch/cpu.cfs_quota_us": "500000\n", "cpu/batch/cpu.cfs_period_us": "100000\n"}, 5),
    ],
)
def test_usable_cpus_are_the_affinity_capped_by_the_quota(tmp_path, monkeypatch, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/self/cgroup": "3:cpuset:/other\n2:cpu,cpuacct:/batch/job\n0::/pod/job:1\n"} if files else {}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cpus, "_ROOT", tmp_path)
    assert usable_cpus() == expected


def test_a_decorated_generator_has_the_settings_whenever_it_runs_and_its_caller_never():
    before, seen = settings(), []

    @Context(THREADS=77)
    def generate():
        sent = yield settings().THREADS
        with Context(THREADS=sent):
            yield settings().THREADS
            yield settings().THREADS
        try:
            yield settings().THREADS, settings().TARGET
        except KeyError:
            return settings().THREADS
        finally:
            seen.append(settings().THREADS)

    for is_closed in (False, True):
        steps = generate()
        assert (next(steps), settings()) == (77, before)
        assert (steps.send(78), settings()) == (78, before)
        assert (next(steps), settings()) == (78, before)
        with Context(TARGET="neon"):
            assert next(steps) == (77, "neon")
        if is_closed:
            steps.close()
        else:
            with pytest.raises(StopIteration, match="77"):
                steps.throw(KeyError())
        assert settings() == before
    assert seen == [77, 77]


def test_decorated_async_functions_have_the_settings_whenever_they_run_and_their_callers_never():
    closed = []

    async def threads():
        await asyncio.sleep(0)
        return settings().THREADS

    @Context(THREADS=77)
    async def generate():
        try:
            yield await threads()
            with Context(THREADS=78):
                yield await threads()
                yield await threads()
        finally:
            closed.append(await threads())

    async def main():
        assert await asyncio.gather(Context(THREADS=77)(threads)(), threads()) == [77, 5]
        assert [(each, await threads()) async for each in generate()] == [(77, 5), (78, 5), (78, 5)]
        await anext(steps := generate())
        await steps.aclose()

    with Context(THREADS=5):
        asyncio.run(main())
    assert closed == [77, 77]


def test_decorated_async_generators_that_outlive_their_event_loop_are_closed_once_under_the_settings(caplog):
    closed = []

    @Context(THREADS=77)
    async def generate():
        try:
            yield
        finally:
            await asyncio.sleep(0)
            closed.append(settings().THREADS)

    async def start(generators):
        for each in generators:
            await anext(each)

    asyncio.run(start(kept := [generate() for _ in range(8)]))
    assert closed == [77] * len(kept) and not caplog.records

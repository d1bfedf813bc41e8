"""The hooks of the pytest plugin that are in force under `--mosaic-arch`."""

import pickle
import traceback
from collections.abc import Generator
from typing import Any, NoReturn

import pytest

from mosaic_passes import Diagnostic, DiagnosticError
from mosaic_tools.common.gpu_on_import import GpuOnImport
from mosaic_tools.common.options import ZEROS_NOTICE

# An exception that got no further than these has not reached the test.
_THREAD_RUNNERS = ("threading", "concurrent.futures.", "multiprocessing.pool", "asyncio.")


class SimulatedSuite:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        # Both since the last report.
        self._faults: list[DiagnosticError] = []
        self._remarks: list[Diagnostic] = []
        # The rendered remarks and warnings of all processes, in order and without repeats.
        self._summary: dict[str, None] = {}
        self._skipped_before_test = 0
        self._workers_profiles: list[bytes] = []
        self._start = GpuOnImport(
            _refuse, **settings, on_diagnostic=self._remarks.append, on_fault=self._faults.append
        )

    def close(self) -> None:
        if self._start.gpu:
            self._start.gpu.cancel()
        self._start.close()

    def pytest_report_header(self) -> str:
        return f"mosaic: simulating {self._settings['arch']}"

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self,
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        gpu, raised = self._start.gpu, getattr(getattr(report, "call", None), "excinfo", None)
        if raised and isinstance(raised.value, pytest.exit.Exception):
            raise raised.value  # From `_refuse`; it would count as an error in the module.
        if gpu and raised and (fault := gpu.fault_behind(raised.value)):
            report.longrepr = "\n".join(map(str, fault.diagnostics))
        return report

    def pytest_collection_finish(self) -> None:
        self._faults.clear()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self) -> None:
        self._skipped_before_test = self._start.gpu.skipped_calls if self._start.gpu else 0

    # Not the outermost wrapper, so that xfail marks apply to the outcome.
    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not (gpu := self._start.gpu):
            return report
        error = call.excinfo.value if call.excinfo else None
        faults = [fault for fault in _drain(self._faults) if _is_lost_in_thread(fault)]
        if error and (fault := gpu.fault_behind(error)):
            faults.append(fault)
        if faults:
            diagnostics = dict.fromkeys(d for fault in faults for d in fault.diagnostics)
            text = "\n".join(map(str, diagnostics))
            call.excinfo = _as_failure(faults[-1])
            report.outcome = "failed"
            bare = pytest.fail.Exception(text, pytrace=False)
            report.longrepr = item.repr_failure(_as_failure(bare))
        elif isinstance(error, AssertionError) and gpu.skipped_calls > self._skipped_before_test:
            report.outcome = "skipped"
            line = (item.location[1] or 0) + 1
            report.longrepr = (str(item.path), line, f"Skipped: {ZEROS_NOTICE}")
        # Under xdist, a report's attributes travel to the process that prints.
        vars(report)["mosaic_remarks"] = [str(remark) for remark in _drain(self._remarks)]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._summary.update(dict.fromkeys(getattr(report, "mosaic_remarks", ())))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._start.profile and hasattr(session.config, "workeroutput"):
            session.config.workeroutput["mosaic_profile"] = pickle.dumps(self._start.profile)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """xdist's, in the process that prints."""
        if profile := getattr(node, "workeroutput", {}).pop("mosaic_profile", None):
            self._workers_profiles.append(profile)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        self._summary.update(dict.fromkeys(map(str, _drain(self._remarks))))
        if self._summary:
            terminalreporter.section("Mosaic GPU remarks and warnings")
            for text in self._summary:
                terminalreporter.line(text)
        if self._settings["check_only"]:
            terminalreporter.line(f"mosaic: {ZEROS_NOTICE}")
        if self._settings["profile"]:
            terminalreporter.section("Mosaic GPU profile")
            terminalreporter.line(str(self._whole_profile()))

    def _whole_profile(self) -> object:
        from mosaic_opt import Profile

        whole = self._start.profile or Profile()
        for part in _drain(self._workers_profiles):
            whole.add(pickle.loads(part))
        return whole


def _refuse(reason: str) -> NoReturn:
    pytest.exit(reason, returncode=pytest.ExitCode.USAGE_ERROR)


def _drain(items: list[Any]) -> list[Any]:
    """Other threads may be appending."""
    return [items.pop(0) for _ in range(len(items))]


def _is_lost_in_thread(fault: BaseException) -> bool:
    catcher = next((frame for frame, _ in traceback.walk_tb(fault.__traceback__)), None)
    return bool(catcher and catcher.f_globals.get("__name__", "").startswith(_THREAD_RUNNERS))


def _as_failure(fault: BaseException) -> pytest.ExceptionInfo[BaseException]:
    try:
        raise fault
    except BaseException:
        return pytest.ExceptionInfo.from_current()

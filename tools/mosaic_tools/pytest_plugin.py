"""`pytest --mosaic-arch=ARCH`: a test suite on a simulated GPU.

Every pytest run loads this module, so without the flag it imports nothing of weight.
"""

import pytest

from mosaic_tools.common.options import any_given, declare_gpu, gpu_settings


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("mosaic", "Mosaic GPU kernels without a GPU")
    declare_gpu(group.addoption, "mosaic-", "simulate this GPU, such as sm_100a")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    options = early_config.known_args_namespace
    if options.mosaic_arch is None:
        if any_given(options):
            raise pytest.UsageError("the --mosaic options need --mosaic-arch, such as sm_100a")
        return
    try:
        settings = gpu_settings(options)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    from mosaic_tools.pytest.suite import SimulatedSuite

    try:
        suite = SimulatedSuite(settings)
    except pytest.exit.Exception as refusal:  # JAX was imported, and pytest cannot exit yet.
        raise pytest.UsageError(refusal.msg) from None
    early_config.add_cleanup(suite.close)
    early_config.pluginmanager.register(suite, "mosaic-simulated-suite")

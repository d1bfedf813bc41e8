# ruff: noqa: F821
# lit provides `config` and `lit_config`.

import os
import sys

import lit.formats

config.name = "mosaic-opt"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.excludes = ["Inputs"]
config.test_source_root = os.path.dirname(__file__)
default_output = os.path.join(config.test_source_root, os.pardir, "build", "lit")
config.test_exec_root = lit_config.params.get("output", os.path.abspath(default_output))
# mosaic-opt and FileCheck are installed beside the Python that runs lit.
config.environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])

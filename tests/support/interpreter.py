"""Triton kernels on a CPU."""

import os
import subprocess
import sys

from tests.support.graph import ROOT


def interpret(module, call):
    """Make a call among the module's names. Triton reads its switch as it defines a kernel."""
    command = [sys.executable, "-c", f"from {module} import *; {call}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)

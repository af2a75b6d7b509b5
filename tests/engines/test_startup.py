"""Having the package installed costs an engine's users nothing."""

import subprocess
import sys

SCRIPT = """
import sys
from {module} import {load_plugins} as load_plugins
{baseline}
before = set(sys.modules)
load_plugins()
print("IMPORTED", *sorted(set(sys.modules) - before))
"""


def test_loading_the_plugin_imports_next_to_nothing(driver):
    script = SCRIPT.format(**driver.PLUGIN_LOADER)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    imported = result.stdout.partition("IMPORTED")[2].split()
    assert f"mxfp4_linear.integrations.{driver.ENGINE.package}" in imported
    assert "mxfp4_linear.format" not in imported
    assert len(imported) < 50, imported

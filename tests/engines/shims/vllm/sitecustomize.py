"""Lets vLLM's vision-language models import on a CPU. Python runs this in each of its processes."""

import sys
from types import ModuleType

# torchvision's compiled operators do not load beside a CPU torch, and no test needs them.
sys.modules["torchvision._meta_registrations"] = ModuleType("_meta_registrations")

"""The device that a user names."""

import torch

from mxfp4_linear.errors import MXFP4Error


def working_device(device: torch.device | str | None) -> torch.device:
    """Return the device asked for, having tried it, or else the GPU if there is one."""
    if device is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=device).cpu().to(device).device  # "meta" holds no values
    except (RuntimeError, AssertionError, ImportError, TypeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise MXFP4Error(f"cannot use the device {str(device)!r} ({cause}); try 'cpu'") from None

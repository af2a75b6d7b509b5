import pytest
import torch

from mxfp4_linear.calibration.methods.replay import replayed


def product_and_sum(left, right):
    return left @ right, left.sum(0)


@pytest.mark.gpu
def test_each_call_sees_its_own_arguments():
    run, generator = replayed(product_and_sum), torch.Generator().manual_seed(0)
    for rows, mode in [(3, torch.inference_mode), (5, torch.no_grad), (3, torch.no_grad)]:
        with mode():
            left = torch.randint(-8, 8, (4, rows), generator=generator).cuda().float().T
            right = torch.randint(-8, 8, (4, 2), generator=generator).cuda().float()
            torch.testing.assert_close(run(left, right), product_and_sum(left, right))

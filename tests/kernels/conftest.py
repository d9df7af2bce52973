import pytest
import torch

pytest.importorskip("triton")

ON_GPU = torch.cuda.is_available()


def pytest_itemcollected(item):
    # Triton's interpreter computes unused lanes too, and NumPy would warn of their values.
    item.add_marker(pytest.mark.filterwarnings("ignore::RuntimeWarning"))


@pytest.fixture(autouse=True)
def seeded_on_the_kernels_device():
    torch.manual_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        yield


@pytest.fixture(
    params=[torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)],
    ids=["fp32", "bf16"],
)
def dtype(request):
    """Triton's interpreter, which stands in for a GPU, cannot compute in bfloat16."""
    return request.param

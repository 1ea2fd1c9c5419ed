import pytest
import torch
from support.authors import EXAMPLES, command, loaded

import tunegen

pytestmark = pytest.mark.gpu


def test_a_new_folder_is_tuned_and_called(tmp_path):
    assert command("new", tmp_path / "mine") == 0
    with loaded(tmp_path / "mine"):
        winner = tunegen.tune("mine", m=16, n=1000, budget=4)
        choice = tunegen.lookup("mine", m=9, n=1000)
        x, bias = torch.randn(9, 1000, device="cuda"), torch.randn(1000, device="cuda")
        assert torch.equal(tunegen.run("mine", {"x": x, "bias": bias}, m=9, n=1000), (x + bias).relu())
    assert (choice.match, choice.config) == ("exact", winner.config)


@pytest.mark.parametrize(("m", "n", "dtype"), [(3, 8, torch.float16), (301, 5000, torch.bfloat16)])
def test_the_rmsnorm_example_matches_torch(m, n, dtype):
    x, gain = torch.randn(m, n, device="cuda").to(dtype), torch.randn(n, device="cuda").to(dtype)
    with loaded(EXAMPLES / "rmsnorm"):
        y = tunegen.run("rmsnorm", {"x": x, "gain": gain}, m=m, n=n, dtype=dtype)
    torch.testing.assert_close(y, torch.nn.functional.rms_norm(x.float(), [n], gain.float(), 1e-6).to(dtype))

import re
import shlex

import pytest
from support.vllm_models import tiny_llama

from tunegen.runtime import choosing
from tunegen.winners.workloads import read_workload


@pytest.mark.parametrize(("name", "dtype"), [("awq", "bfloat16"), ("modelopt", "float16")])
def test_warm_compiles_all_that_the_server_loads(name, dtype, in_vllm, cli, tmp_path, monkeypatch):
    """The AWQ checkpoint's scales are float16, and vLLM casts them."""
    model, warmed = tiny_llama(tmp_path, name, attention_bias=True, num_hidden_layers=1), set()
    run = in_vllm.start("start_as_on_a_gpu", model.folder, dtype=dtype)
    monkeypatch.setattr(choosing, "cached_binary", lambda kernel, arch: warmed.add(kernel.source))
    assert cli("warm", "--model", model.folder, "--gpu", "H100", "--dtype", dtype).status == 0
    (_, advice), loaded = run.result()
    assert loaded and loaded <= warmed

    untuned, workload = re.search(r"(\d+) of .* `tunegen tune --workload (.*)`", advice).groups()
    assert len(read_workload(*shlex.split(workload))) == int(untuned)

import importlib.util
import json
import os
import select
import socket
import subprocess
import sys

import pytest
from support.planted import THREADS

from tunegen.errors import TunegenError
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.tuning import cluster
from tunegen.tuning.ray_session import connected, staying_local
from tunegen.tuning.settings import TuneSettings
from tunegen.tuning.store import Store

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


def test_a_lost_nodes_problems_run_again_and_each_kind_of_gpu_gets_its_own_winner(planted):
    command = [sys.executable, "-m", "support.ray_rehearsal", planted(threads=THREADS)]
    with socket.create_server(("127.0.0.1", 0)) as proxy:  # any request for another machine would end up here
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "no_proxy": "127.0.0.1,localhost"}
        env |= dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{proxy.getsockname()[1]}")
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=240)
        assert done.returncode == 0, done.stderr
        assert not select.select([proxy], [], [], 0)[0], "Ray tried to reach another machine"

    with_a_loss, with_two_kinds = json.loads(done.stdout.splitlines()[-1])
    assert with_a_loss == [[64, "best at 256", "tuned"], [128, "best at 256", "tuned"]]
    assert with_two_kinds == [[64, "best at 256", "skipped"], [64, "best at 512", "tuned"]]
    with Store() as store:
        for n, best in (64, 256), (128, 256), (64, 512):
            key = get_op("triple").problem(m=8, n=n), Gpu(f"best at {best}", "sm_90a", 132)
            assert store.winner(*key).config["THREADS"] == best
            assert sum(trial.status == "ok" for trial in store.trials(*key)) == len(THREADS)


def test_a_mistyped_address_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for address, cause in (f"127.0.0.1:{deaf.getsockname()[1]}", "refused"), ("locale", "HOST:PORT"):
            with pytest.raises(TunegenError, match=cause), connected(address):
                pass


@pytest.mark.parametrize(("db", "expected"), [(None, ".local/share/tunegen/tunegen.db"), ("~/mine.db", "mine.db")])
def test_a_local_cluster_stores_its_results_in_the_users_home_and_not_in_rays(tmp_path, monkeypatch, db, expected):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("TUNEGEN_DB")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    monkeypatch.setattr(cluster, "connected", lambda address: staying_local())
    monkeypatch.setattr(cluster, "_kinds_of_gpu", lambda ray, connect: {})
    list(cluster.tune_on_cluster([], TuneSettings(), db, "local"))
    assert list(tmp_path.rglob("*.db")) == [tmp_path / expected]

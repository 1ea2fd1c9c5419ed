"""Run by test_cluster.py: tune on a two-node Ray cluster on the loopback, and print what happened as JSON."""

import json
import sys
import threading
import time
from pathlib import Path

import tunegen
from support.planted import recording, wait_until
from support.recorded_measurer import RecordedMeasurer
from tunegen.kernels.gpus import Gpu
from tunegen.ops import get_op
from tunegen.tuning.budget import Budget
from tunegen.tuning.cluster import tune_on_cluster
from tunegen.tuning.ray_session import staying_local
from tunegen.tuning.settings import TuneSettings

FOLDER = Path(sys.argv[1])
MARK = FOLDER / "doomed node is busy"


def connect(timeout, cores):
    """A node's labels say which GPU it has, and whether it hangs until it is killed."""
    import ray

    labels = ray.get_runtime_context().get_node_labels()
    measurer = RecordedMeasurer(recording(best=int(labels["best"])), Gpu(f"best at {labels['best']}", "sm_90a", 132))
    if "doomed" in labels:
        measurer.race = lambda *arguments: (MARK.touch(), time.sleep(100))
    else:  # so that this node cannot take every task
        race = measurer.race
        measurer.race = lambda *arguments: (wait_until(MARK.exists), race(*arguments))[1]
    return measurer


def tune(cluster, *sizes):
    problems = [get_op("triple").problem(m=8, n=n) for n in sizes]
    outcomes = tune_on_cluster(problems, TuneSettings(Budget(32)), None, cluster.address, connect=connect)
    return sorted([each.problem.n, each.gpu.name, each.state] for each in outcomes)


tunegen.load_folder(FOLDER)
with staying_local():
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "num_gpus": 1, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "labels": {"best": "256"}})
    try:
        doomed = cluster.add_node(**node, labels={"best": "256", "doomed": "yes"})
        killer = threading.Thread(target=lambda: (wait_until(MARK.exists), cluster.remove_node(doomed)))
        killer.start()
        with_a_loss = tune(cluster, 64, 128)
        killer.join()
        cluster.add_node(**node, labels={"best": "512"})
        print(json.dumps([with_a_loss, tune(cluster, 64)]))
    finally:
        cluster.shutdown()

import os
import subprocess
import sys

from support.planted import GPU, THREADS

from tunegen.ops import get_op
from tunegen.tuning.store import Store

# Given a third argument, it stops for good after its fifth trial is stored, and says so.
TUNER = """
import sys, time, tunegen
from support import planted
from tunegen.tuning import api
from support.recorded_measurer import RecordedMeasurer

class Measurer(RecordedMeasurer):
    width, trials = 1, 0

    def trial(self, *arguments):
        self.trials += 1
        if sys.argv[3:] and self.trials > 5:
            print(flush=True)
            time.sleep(100)
        return super().trial(*arguments)

measurer = Measurer(planted.recording(), planted.GPU)
api.on_current_device = lambda timeout: measurer
tunegen.load_folder(sys.argv[1])
tunegen.tune("triple", m=8, n=sys.argv[2], budget=32)
print(measurer.trials)
"""


def test_tuners_share_a_new_database_and_a_killed_one_continues(planted):
    folder, env = planted(threads=THREADS), os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}

    def start(*arguments):
        return subprocess.Popen([sys.executable, "-c", TUNER, folder, *arguments], env=env, stdout=subprocess.PIPE)

    tuners = [start(n) for n in ("16", "32", "48")]
    with start("64", "stall") as doomed:
        doomed.stdout.readline()
        doomed.kill()
    tuners.append(start("64"))

    assert [(int(each.communicate()[0]), each.returncode) for each in tuners] == [(32, 0)] * 3 + [(27, 0)]
    with Store() as store:
        winners = [store.winner(get_op("triple").problem(m=8, n=n), GPU) for n in (16, 32, 48, 64)]
    assert [winner.config["THREADS"] for winner in winners] == [256] * 4

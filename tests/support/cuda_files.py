"""What the tests of plain `.cu` families share. The winners' times are invented."""

import shutil
import subprocess

import pytest

from support.authors import EXAMPLES
from support.stored_rows import H100, WHEN, store
from tunegen.ops import families, get_op
from tunegen.winners.winner import Winner

SOFTMAX = EXAMPLES / "softmax"
HAND_WRITTEN = "  // The ladder, written by hand."


def edit(path, old, new):
    """Returns the line of the change."""
    text = path.read_text()
    path.write_text(text.replace(old, new, 1))
    return text[: text.index(old)].count("\n") + 1


def render(name, fields, gpu=H100, **knobs):
    family = families()[name]
    return family.render(get_op(family.space.op).problem(**fields), gpu, family.space.default | knobs)


def store_winner(name, fields, gpu=H100, **knobs):
    kernel, problem = render(name, fields, gpu, **knobs), get_op(families()[name].space.op).problem(**fields)
    measured = (2.5, 2.0, 3.0, None, None, kernel.code_hash, "13.0", "13.0", WHEN)
    store(Winner(problem.op.name, problem.bucketed().fields, gpu, name, kernel.config, *measured))


def softmax_with(ladder):
    """The example's file, with `ladder` pasted where its own was."""
    return (SOFTMAX / "softmax.cu").read_text().partition(HAND_WRITTEN)[0] + ladder + "}\n"


def nvcc(folder, source, *arguments):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    (folder / "pasted.cu").write_text(source)
    done = subprocess.run(["nvcc", "-std=c++17", "pasted.cu", *arguments], cwd=folder, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")

import json
from types import SimpleNamespace
from unittest import mock

import pytest

import tunegen
from support.stored_rows import TOY_SPACE, TOY_TEMPLATE
from tunegen import files
from tunegen.cli import main
from tunegen.ops import families


@pytest.fixture
def shipped(tmp_path_factory, monkeypatch):
    """An empty folder in the place of tuning_db."""
    monkeypatch.setattr(files, "SHIPPED_TABLES", tmp_path_factory.mktemp("shipped"))
    return files.SHIPPED_TABLES


@pytest.fixture
def toy(tmp_path_factory, shipped):
    """Makes the toy the only family. Call the result with two texts to edit its template."""
    folder = tmp_path_factory.mktemp("toy")
    (folder / "toy.toml").write_text(TOY_SPACE)

    def edit(old="", new=""):
        (folder / "toy.cu.j2").write_text(TOY_TEMPLATE.replace(old, new))
        tunegen.load_folder(folder)

    with mock.patch.dict(families(), clear=True), mock.patch.dict("tunegen.ops.folders._loaded", clear=True):
        edit()
        yield edit
    tunegen.use_table(None)


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        data = json.loads(out) if "--json" in arguments and out else None
        return SimpleNamespace(status=exit.value.code, out=out, err=err, data=data)

    return run

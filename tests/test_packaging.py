import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_has_every_module_and_finds_its_configs(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
        assert {path.relative_to(ROOT).as_posix() for path in ROOT.glob("rlvr_lightning/**/*.py")} <= {
            *wheel.namelist()
        }
    script = "from rlvr_lightning.configs import FOLDER, shipped; print(FOLDER, *shipped(), sep='\\n')"
    folder, *names = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True).splitlines()
    assert Path(folder) == tmp_path / "rlvr_lightning/configs"
    assert names == sorted(path.name for path in ROOT.glob("configs/*.yaml"))

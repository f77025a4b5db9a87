"""`make gpu`, as far as a machine without a GPU can tell."""

import subprocess
import sys
import zipfile

import pytest

from tests.gpu import run


def test_every_test_file_is_in_a_group():
    def files(paths):
        places = [run.ROOT / path for path in paths]
        assert all(place.exists() for place in places)
        return {
            file for file in run.ROOT.glob("tests/*/test_*.py") if {file, file.parent} & {*places}
        }

    covered = set()
    for arguments in run.GROUPS.values():
        named = [each for each in arguments if each.startswith("tests/")]
        ignored = [each.removeprefix("--ignore=") for each in arguments if "--ignore" in each]
        covered |= files(named) - files(ignored)
    assert covered == set(run.ROOT.glob("tests/**/test_*.py"))


@pytest.mark.cpu("a machine without a GPU")
def test_no_gpu_is_a_failure():
    result = subprocess.run([sys.executable, run.__file__], capture_output=True, text=True)
    assert result.returncode == 1
    assert "finds no GPU" in result.stderr


def test_a_missing_package_comes_from_its_wheel_and_an_installed_one_does_not(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(run, "REQUIRED", ["numpy", "only_in_a_wheel"])
    with pytest.raises(SystemExit, match=r"pip download .* only_in_a_wheel$"):
        run.unpack(tmp_path, tmp_path / "unpacked")
    for name in ("numpy", "only_in_a_wheel", "optional"):
        with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
    run.unpack(tmp_path, tmp_path / "unpacked")
    assert {file.stem for file in (tmp_path / "unpacked").iterdir()} == {
        "only_in_a_wheel",
        "optional",
    }

"""Checkpoints on a stand-in for NFS, whose clients remember that a name was missing."""

import errno
import os
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest

import funcshard as fs
from tests.support.saving import assert_same, build, everything, meet, train


@contextmanager
def remembering_misses(root):
    """As Linux does: a miss below `root` stands until this process opens the name's parent."""
    misses, real_stat, real_open, real_listdir = set(), os.stat, os.open, os.listdir

    def look_up(path):
        path = Path(path)
        for name in (*reversed(path.parents), path) if path.is_relative_to(root) else ():
            if name in misses or not os.access(name, os.F_OK):
                misses.add(name)
                raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))

    def stat(path, **options):
        look_up(path)
        return real_stat(path, **options)

    def listdir(path):
        look_up(path)
        return real_listdir(path)

    def open(path, flags, *args, **options):
        if not flags & os.O_CREAT:
            look_up(path)
        misses.difference_update([name for name in misses if name.parent == Path(path)])
        return real_open(path, flags, *args, **options)

    # Rank 0 makes the folders, and a client knows of its own changes.
    client = mock.patch.multiple(os, stat=stat, open=open, listdir=listdir)
    with client if fs.rank() else nullcontext():
        yield


@pytest.mark.ranks(2)
@pytest.mark.parametrize("background", [False, True])
def test_the_first_save_works_where_resume_has_just_found_no_folder(background, tmp_path):
    run = fs.RunFolder(tmp_path / "runs" / "first", background=background)
    with remembering_misses(tmp_path):
        state = train(run.resume(build()), 1)
        run.save(state).wait()
        assert_same(run.resume(build(1)), everything(state))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", ["load", "read_metadata", "latest"])
def test_a_host_finds_a_checkpoint_that_it_missed_before(reader, tmp_path):
    state, folder = train(build(), 1), tmp_path / "run" / "step-00000001"
    with remembering_misses(tmp_path):
        fs.save(state, tmp_path / "new" / folder.name, metadata={"a": 1})
        assert not folder.exists()
        meet()
        if fs.rank() == 0:
            (tmp_path / "new").rename(folder.parent)
        meet()
        assert folder.exists() == (fs.rank() == 0)
        if reader == "load":
            assert fs.load(folder, like=state).step == 1
        elif reader == "read_metadata":
            assert fs.read_metadata(folder) == {"a": 1}
        else:
            assert fs.RunFolder(folder.parent).latest() == folder

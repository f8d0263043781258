"""Tells a folder on a network file system, which can stall, from one on this machine's disks."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import psutil

from tracker.logs.folder import RunFolder

SPOOL_PREFIX = "tracker-spool-"
_REMOTE = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afpfs", "webdav", "afs", "lustre", "gpfs"),
    *("beegfs", "ceph", "glusterfs", "wekafs", "panfs", "pvfs2", "dvs", "gfs2", "ocfs2"),
    *("fuse", "macfuse", "osxfuse"),
}
# The root of a container that runs without privileges.
_LOCAL_FUSE = {"fuse.fuse-overlayfs", "fuse-overlayfs", "fuse.unionfs"}


def is_remote(path: Path, mounts: Mapping[str, str]) -> bool:
    """`mounts` gives the type at each mount point. The path need not exist yet."""
    real = Path(os.path.realpath(path))
    kind = next((mounts[str(one)] for one in (real, *real.parents) if str(one) in mounts), "")
    return kind.partition(".")[0] in _REMOTE and kind not in _LOCAL_FUSE


def spool_is_nearer(data: Path) -> bool:
    """Whether the data folder is remote, and the place for spools is not."""
    try:
        mounts = {one.mountpoint: one.fstype for one in psutil.disk_partitions(all=True)}
        return is_remote(data, mounts) and not is_remote(Path(tempfile.gettempdir()), mounts)
    except OSError:
        return False


def new_spool(run_id: str) -> RunFolder:
    """A folder on this machine's disk, in which a job writes in place of its run's."""
    spool = RunFolder(Path(tempfile.mkdtemp(prefix=SPOOL_PREFIX)) / run_id)
    spool.path.mkdir()
    return spool

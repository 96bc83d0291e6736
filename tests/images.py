"""Builds a real container image of this Python, with no registry and none of the schedulers' commands."""

import io
import re
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

from support import ROOT, run

import jaxhpc

_LEFT_OUT = re.compile(
    r"/(include|share|tests?|playwright|mypy\w*|jupyterlab|sphinx|babel|matplotlib|jedi|debugpy|grain|notebook)$"
    r"|/(fontTools|array_record|sqlalchemy|grpc|cryptography|hypothesis|pillow.libs|PIL|bin/uv)$|\.(a|pth)$|__mypyc"
)
_UNCOMPRESSED_FROM_TAR = ("-tar", "-quiet", "-no-progress", "-noD", "-noF", "-no-duplicates")


def build_image(path):
    version, packages = sysconfig.get_python_version(), Path(sysconfig.get_path("purelib"))
    home = f"opt/python/lib/python{version}/site-packages"
    squashfs = path.with_suffix(".squashfs")
    command = ["mksquashfs", "-", squashfs, *_UNCOMPRESSED_FROM_TAR]

    def wanted(entry):
        return None if _LEFT_OUT.search(entry.name) and "/jax" not in entry.name else entry

    with (
        subprocess.Popen(command, stdin=subprocess.PIPE) as writer,
        tarfile.open(fileobj=writer.stdin, mode="w|", bufsize=2**20, copybufsize=2**20) as tar,
    ):
        tar.add(
            sys.base_prefix,
            "opt/python",
            filter=lambda entry: None if entry.name == home else wanted(entry),
        )
        tar.dereference = True
        tar.add(packages, home, filter=wanted)
        tar.add(Path(sys.prefix, "share/jupyter/nbconvert"), "opt/python/share/jupyter/nbconvert")
        if not (packages / "jaxhpc").exists():  # an editable install
            tar.add(Path(jaxhpc.__file__).parent, f"{home}/jaxhpc")
            tar.add(ROOT / "tutorials", f"{home}/jaxhpc/shipped/tutorials")
        for folder in ("/dev", "/etc", "/proc", "/sys", "/tmp", "/var/tmp"):
            tar.add(folder, recursive=False)
        programs, compiled = ["/bin/sh", "/usr/bin/env"], packages.glob("**/*.so")
        libraries = run("ldd", *programs, sys.executable, *compiled, status=None).stdout
        for file in {*programs, *re.findall(r"(?<=\s)/(?:usr/)?lib\S+", libraries)}:
            tar.add(file)
        link = tarfile.TarInfo("usr/local/bin/python")
        link.type, link.linkname = tarfile.SYMTYPE, f"/opt/python/bin/python{version}"
        tar.addfile(link)
        test = tarfile.TarInfo(".singularity.d/actions/test")  # HTCondor calls it before each job
        test.mode, test.size = 0o755, len(script := b"#!/bin/sh\n")
        tar.addfile(test, io.BytesIO(script))
    assert writer.returncode == 0
    run("apptainer", "sif", "new", path)
    architecture = {"x86_64": 2, "aarch64": 4}[sysconfig.get_platform().partition("-")[2]]
    root_file_system = ["--datatype=4", "--parttype=2", "--partfs=1", f"--partarch={architecture}"]
    run("apptainer", "sif", "add", *root_file_system, path, squashfs)
    squashfs.unlink()

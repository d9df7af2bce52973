"""Follows a Dockerfile in a folder, with this machine's Python for the base image."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template

from tests.deploy.manifests import ROOT

SYSTEM_STEPS = ("apt-get ", "useradd ")  # they would change this machine, so they are only linted


def dockerfile(role):
    return ROOT / f"deploy/docker/{role}.Dockerfile"


def copy_context(target):
    """Understands the form that our .dockerignore has.

    That form is: nothing, then names let in, then names left out anywhere.
    """
    first, *rules = (
        line
        for line in (ROOT / ".dockerignore").read_text().splitlines()
        if not line.startswith("#")
    )
    assert first == "*" and all(rule.startswith(("!", "**/")) for rule in rules)
    ignore = shutil.ignore_patterns(*(rule[3:] for rule in rules if rule.startswith("**/")))
    target.mkdir()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        copy(ROOT / name, target, ignore)


def copy(source, folder, ignore=None):
    if source.is_dir():
        shutil.copytree(source, folder / source.name, ignore=ignore)
    else:
        shutil.copy(source, folder)


class Image:
    def __init__(self, role, folder):
        self._context, self._root = folder / "context", folder / "root"
        self._workdir, self.user = self._root, "0"
        self.environment = {"PATH": f"{Path(sys.base_prefix, 'bin')}:{os.defpath}"}
        copy_context(self._context)
        lines = [
            line
            for line in dockerfile(role).read_text().splitlines()
            if line and not line.startswith("#")
        ]
        for instruction in "\n".join(lines).replace("\\\n", " ").splitlines():
            self._follow(*instruction.replace("/opt/", f"{self._root}/opt/").split(maxsplit=1))
        shutil.rmtree(self._root / "opt/source")  # so that only what was installed can run

    def run(self, *command):
        return subprocess.run(
            command, env=self.environment, cwd="/", capture_output=True, text=True, check=True
        ).stdout

    def _follow(self, verb, rest):
        match verb:
            case "ENV":
                for name, _, value in (pair.partition("=") for pair in shlex.split(rest)):
                    self.environment[name] = Template(value).substitute(self.environment)
            case "WORKDIR":
                self._workdir = self._root / rest.removeprefix(str(self._root)).lstrip("/")
                self._workdir.mkdir(parents=True, exist_ok=True)
            case "COPY":
                source, target = rest.split()
                for path in self._context.iterdir() if source == "." else [self._context / source]:
                    copy(path, self._workdir / target)
            case "RUN" if not rest.startswith(SYSTEM_STEPS):
                # The environment is inherited for pip's set-up.
                inherited = {
                    name: value for name, value in os.environ.items() if name != "PYTHONPATH"
                }
                # Byte-compiling all of PyTorch would take most of the time.
                inherited["PIP_COMPILE"] = "0"
                subprocess.run(
                    rest,
                    shell=True,
                    check=True,
                    cwd=self._workdir,
                    env=inherited | self.environment,
                )
            case "USER":
                self.user = rest
            case "ENTRYPOINT":
                self.entrypoint = json.loads(rest)
            case "CMD":
                self.arguments = json.loads(rest)
            case _:
                assert verb in ("FROM", "RUN", "EXPOSE"), f"{verb} is not understood"

import os
import subprocess
import sys
from contextlib import contextmanager

from tests.support.servers import Server

TORCH = "torch==2.13.0"  # as in the Makefile


class Environment:
    """A new virtual environment.

    Its programs run in its own folder and cannot see the checkout.
    """

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
        self._folder, self._bin = folder, folder / "venv" / "bin"
        foreign = ("PYTHON", "DEMASK_", "VIRTUAL_ENV")
        self._variables = {
            name: value for name, value in os.environ.items() if not name.startswith(foreign)
        }

    def install(self, *requirements):
        # Nothing is compiled, as most of torch is never imported.
        self.run("pip", "install", "--quiet", "--no-compile", *requirements)

    def run(self, program, *arguments):
        """Returns its standard output."""
        line = [self._bin / program, *arguments]
        return subprocess.check_output(line, cwd=self._folder, env=self._variables, text=True)

    def server(self, command, variables=None, **flags):
        """A test server that runs what is installed here."""
        variables = {"PYTHONPATH": ""} | (variables or {})
        return Server(command, variables, python=str(self._bin / "python"), **flags)

    @contextmanager
    def start_server(self, *arguments):
        """`demask ARGUMENTS`, which gets SIGTERM when the `with` block ends."""
        line = [self._bin / "demask", *arguments]
        with subprocess.Popen(
            line, cwd=self._folder, env=self._variables, text=True, stdout=subprocess.PIPE
        ) as server:
            try:
                yield server
            finally:
                server.terminate()

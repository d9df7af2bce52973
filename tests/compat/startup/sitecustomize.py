"""Makes a process say where it imports each demask package from.

Python loads this file at start, because its folder is on PYTHONPATH. Without these reports, a
process that fell back on the installed demask would compare today's code with itself.
"""

import os
import sys
from importlib.machinery import PathFinder


class ReportingFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        # A submodule always comes from its package's folder, so packages are enough.
        if not name.startswith("demask") or "." in name:
            return None
        spec = PathFinder.find_spec(name)
        origin = spec.origin if spec else "outside sys.path"
        os.write(2, f"process {os.getpid()} imports {name} from {origin}\n".encode())
        return spec


sys.meta_path.insert(0, ReportingFinder)

"""Takes a folder that holds a plan, and leaves SGLang's timings in it."""

import pickle
import sys
from pathlib import Path

from benchmarks.versus_sglang.peer.engine import start_engine
from benchmarks.versus_sglang.peer.timing import time_load


def main(folder: Path) -> None:
    plan = pickle.loads((folder / "plan").read_bytes())
    with start_engine(plan, folder) as engine:
        timings = [time_load(engine, plan, load, folder) for load in plan.loads]
    (folder / "timings").write_bytes(pickle.dumps(timings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""How a rank's process begins: `python -m demask_shard.server.rank_main MODULE SOCKET`.

The engine's module takes long to import, and the process must answer its front meanwhile.
"""

import signal
import sys
from importlib import import_module

from demask_common.tether import answer_parent

if __name__ == "__main__":  # SGLang's processes import this module again.
    # The front decides when draining is over, and it alone has keys to reload.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    answer_parent()
    module, descriptor = sys.argv[1:]
    import_module(module).main(int(descriptor))

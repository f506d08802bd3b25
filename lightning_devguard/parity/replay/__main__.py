"""`python -m lightning_devguard.parity.replay PARENT_PID FOLDER` starts the server that forks each check."""

import os
import sys
from pathlib import Path

from lightning_devguard.parity.protocol import REPLAY_VARIABLE
from lightning_devguard.parity.replay.server import serve

if __name__ == "__main__":
    if not os.environ.get(REPLAY_VARIABLE) or len(sys.argv) != 3:
        sys.exit("This is DeviceGuard's worker. To check a file, run `lightning-devguard verify FILE`.")
    serve(int(sys.argv[1]), Path(sys.argv[2]))

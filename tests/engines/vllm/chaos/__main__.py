import os
import sys
from pathlib import Path

import loopback

# The ports of a killed process must stay free for its next start.
loopback.isolate()

from chaos.run import main  # noqa: E402

main(Path(sys.argv[1]), int(os.getenv("TEST_SEED", "1")), int(os.getenv("TEST_UPDATES", "200")))

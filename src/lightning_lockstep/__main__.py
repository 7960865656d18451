import sys

from lightning_lockstep.cli import main

sys.exit(main())

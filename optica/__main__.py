import sys

from optica.cli import main

sys.exit(main())

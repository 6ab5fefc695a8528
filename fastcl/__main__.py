import sys

from fastcl.cli import main

sys.exit(main())

import sys

from sgl_prebuilt.cli import main

sys.exit(main())

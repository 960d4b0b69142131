import sys

from onnxdbg.cli import main

sys.exit(main())

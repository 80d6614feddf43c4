import sys

from padcollate.cli import main

if __name__ == "__main__":
    sys.exit(main())

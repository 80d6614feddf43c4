import sys

from _padcollate_command import main
from padcollate import __version__

if __name__ == "__main__":
    sys.exit(main(version=__version__))

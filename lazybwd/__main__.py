"""`python -m lazybwd`: run an unedited program with lazybwd enabled."""

import sys

from lazybwd.frontend.launcher import main

if __name__ == "__main__":
    main(sys.argv[1:])

"""`python -m kodachi`."""

from kodachi.cli import main

if __name__ == "__main__":
    main()

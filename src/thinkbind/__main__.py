"""The entry point of `python -m thinkbind`."""

from thinkbind.cli import main

if __name__ == "__main__":
    main()

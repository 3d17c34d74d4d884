"""`python -m parity`."""

from parity.command.main import main

if __name__ == "__main__":
    main()

"""`python cli.py ...` in a checkout is `cmc ...` once installed."""

from cmc.commands.main import main

if __name__ == "__main__":
    main()

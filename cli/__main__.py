"""`python -m fissure.cli`."""

from fissure.cli.main import main

if __name__ == "__main__":
    main()

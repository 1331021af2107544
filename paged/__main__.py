"""The entry point of `paged`. It imports nothing until it can catch Ctrl-C."""

import sys


def main() -> None:
    try:
        from .cli import run

        run()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()

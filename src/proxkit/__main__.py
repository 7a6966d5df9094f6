"""``python -m proxkit``, and the ``proxkit`` script."""

import gc
import os
import sys


def main() -> None:
    gc.set_threshold(200_000)  # Sweeps over the libraries' objects, at import and at exit, would take a second.
    os.environ.setdefault("POLARS_THP", "1")  # Without huge pages, page faults take half the time of parsing.
    try:
        if sys.argv[1:] == ["warmup"]:  # A container image for the library need not install the extra.
            from proxkit.cli.commands.warmup import run_command

            return run_command()
        from proxkit.cli.main import run_cli

        sys.exit(run_cli())
    except ModuleNotFoundError as error:
        sys.exit(f'Error: the command line needs {error.name}: install proxkit with its extra, as "proxkit[cli]"')
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()

"""`python -m gpugnok` is the `gpugnok` command."""

from gpugnok.cli import main

if __name__ == "__main__":
    main()

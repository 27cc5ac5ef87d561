"""Run a Python script or module on software cards."""

import argparse
import runpy
import sys

from tests.support.software_driver import MIB, Card, install

parser = argparse.ArgumentParser(
    prog="python -m tests.support.software_driver", description=__doc__
)
parser.add_argument("--cards", type=int, default=1)
parser.add_argument("--mib", type=int, default=1024, help="each card's memory")
parser.add_argument("-m", dest="run", action="store_const", const=runpy.run_module)
parser.add_argument("program", help="a script or, after -m, a module")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()

install(*(Card(options.mib * MIB) for _ in range(options.cards)))
sys.argv = [options.program, *options.arguments]
(options.run or runpy.run_path)(options.program, run_name="__main__")

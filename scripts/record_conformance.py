"""Record what real Caffe gives for the conformance cases, in tests/conformance/recordings."""

import argparse
import os
import sys
from pathlib import Path

# The cases are part of the checkout, not of the installed package.
sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from caffec.log import logger
from tests.conformance import recording
from tests.conformance.table import MODULES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", metavar="MODULE", help=f"of {', '.join(MODULES)}; by default all")
    parser.add_argument(
        "--caffe",
        default=os.environ.get("CAFFEC_TEST_CAFFE"),
        help="the folder of a real Caffe, whose bin/python imports pycaffe; by default $CAFFEC_TEST_CAFFE",
    )
    arguments = parser.parse_args()
    modules = [Path(name).stem for name in arguments.modules] or MODULES
    if unknown := set(modules) - set(MODULES):
        parser.error(f"tests/conformance/cases has no module {', '.join(sorted(unknown))}")
    if not arguments.caffe or not Path(arguments.caffe, "bin", "python").exists():
        parser.error("give --caffe, or set CAFFEC_TEST_CAFFE, to a folder that has bin/python")
    # Some cases draw warnings on purpose.
    logger.disabled = True
    try:
        recordings = recording.record(arguments.caffe, modules)
    except RuntimeError as error:
        sys.exit(str(error))
    for module, cases in recordings.items():
        recording.save(module, cases)
        print(f"{module}: {len(cases)} cases")


if __name__ == "__main__":
    main()

"""`python -m caffec.dnn SCRIPT [ARGUMENTS]` runs a script whose `cv2.dnn` reads Caffe's files through caffec."""

import os
import runpy
import sys

from caffec.dnn import install

if __name__ == "__main__":
    if len(sys.argv) < 2 or not os.path.isfile(sys.argv[1]):
        sys.exit("usage: python -m caffec.dnn SCRIPT.py [ARGUMENTS]")
    install()
    del sys.argv[0]
    sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    runpy.run_path(sys.argv[0], run_name="__main__")

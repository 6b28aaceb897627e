import sys
from pathlib import Path

from bench.pages import pages, rewrite

for page in [Path(name) for name in sys.argv[1:]] or pages():
    rewrite(page)

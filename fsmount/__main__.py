"""Where the `fsmount` program starts."""

import sys
from typing import NoReturn

from fsmount.cli.group import fsmount, run


def main() -> NoReturn:
    # Without our helper, `mount -t fuse.fsmount` runs `fsmount SOURCE DIR -o OPTS`.
    if len(sys.argv) == 5 and sys.argv[3] == "-o" and "/" in sys.argv[1]:
        from fsmount.system import mount_helper

        mount_helper.main()
    run(fsmount, "fsmount")


if __name__ == "__main__":
    main()
